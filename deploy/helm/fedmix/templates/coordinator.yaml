{{- $name := include "fedmix.name" . }}
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}-coordinator
  labels: {{- include "fedmix.labels" . | nindent 4 }}
spec:
  type: {{ .Values.coordinator.serviceType }}
  # Workers redial by themselves, and a finished run answers for less than one probe period.
  publishNotReadyAddresses: true
  selector:
    {{- include "fedmix.labels" . | nindent 4 }}
    app.kubernetes.io/component: coordinator
  ports: [{ name: grpc, port: 8470 }]
---
apiVersion: batch/v1
kind: Job
metadata:
  name: {{ include "fedmix.revision" . }}-coordinator
  labels: {{- include "fedmix.labels" . | nindent 4 }}
spec:
  backoffLimit: 6
  {{- include "fedmix.failurePolicy" . | nindent 2 }}
  template:
    metadata:
      labels:
        {{- include "fedmix.labels" . | nindent 8 }}
        app.kubernetes.io/component: coordinator
    spec:
      {{- include "fedmix.pod" . | nindent 6 }}
      restartPolicy: Never
      serviceAccountName: {{ $name }}-coordinator
      containers:
        - name: coordinator
          {{- include "fedmix.container" . | nindent 10 }}
          workingDir: /work/files
          command:
            - python
            - /chart/share_invite.py
            - --folder=/secrets
            - --secret={{ include "fedmix.revision" . }}-invite
            - --account=/var/run/secrets/kubernetes.io/serviceaccount
            - --
            - fedmix
            - server
          args:
            - {{ quote .Values.experiment }}
            - --out=/work/runs/{{ .Values.run }}
            - --secrets=/secrets
            - --listen=0.0.0.0:8470
            - {{ .Values.coordinator.advertise | default (print $name "-coordinator") | print "--advertise=" | quote }}
            {{- if .Values.dataClaim }}
            - --set=data.path=/work/data
            {{- end }}
            {{- range .Values.settings }}
            - {{ print "--set=" . | quote }}
            {{- end }}
          ports: [{ name: grpc, containerPort: 8470 }]
          # Kubernetes' own gRPC probe has neither TLS nor a token.
          readinessProbe:
            exec: { command: [fedmix, health, --secrets=/secrets] }
            periodSeconds: 30
            timeoutSeconds: 20
          resources: {{ toJson .Values.coordinator.resources }}
          volumeMounts:
            - { name: chart, mountPath: /chart, readOnly: true }
            - { name: secrets, mountPath: /secrets }
            - { name: storage, mountPath: /secrets/private, subPath: private }
            - { name: storage, mountPath: /work/runs, subPath: runs }
            - { name: storage, mountPath: /cache, subPath: cache }
            {{- include "fedmix.inputMounts" . | nindent 12 }}
      volumes:
        - name: chart
          configMap: { name: {{ $name }}-share-invite }
        - name: secrets
          emptyDir: {}
        - name: storage
          persistentVolumeClaim: { claimName: {{ $name }}-storage }
        {{- include "fedmix.inputVolumes" . | nindent 8 }}
