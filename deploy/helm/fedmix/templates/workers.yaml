{{- if .Values.workers.count }}
{{- $resources := deepCopy .Values.workers.resources }}
{{- if .Values.workers.gpu }}
{{- $resources = merge $resources (dict "limits" (dict "nvidia.com/gpu" 1)) }}
{{- end }}
apiVersion: batch/v1
kind: Job
metadata:
  name: {{ include "fedmix.revision" . }}-workers
  labels: {{- include "fedmix.labels" . | nindent 4 }}
spec:
  # With no count of completions, the first worker to hear that the run is over stops new pods.
  parallelism: {{ .Values.workers.count }}
  backoffLimit: {{ mul 3 .Values.workers.count }}
  {{- include "fedmix.failurePolicy" . | nindent 2 }}
  template:
    metadata:
      labels:
        {{- include "fedmix.labels" . | nindent 8 }}
        app.kubernetes.io/component: worker
    spec:
      {{- include "fedmix.pod" . | nindent 6 }}
      restartPolicy: Never
      automountServiceAccountToken: false
      nodeSelector: {{ toJson .Values.workers.nodeSelector }}
      tolerations: {{ toJson .Values.workers.tolerations }}
      initContainers:
        - name: wait-for-invite
          {{- include "fedmix.container" . | nindent 10 }}
          command:
            - bash
            - -c
            - until [ -e /secrets/invite.json ] || ((SECONDS > {{ int .Values.workers.wait }})); do sleep 1; done
          volumeMounts:
            - { name: invite, mountPath: /secrets, readOnly: true }
      containers:
        - name: worker
          {{- include "fedmix.container" . | nindent 10 }}
          workingDir: /work/files
          command: [fedmix, client]
          args:
            - --invite=/secrets/invite.json
            - --server={{ include "fedmix.name" . }}-coordinator
            - --wait={{ int .Values.workers.wait }}
            - --device={{ ternary "cuda" "cpu" .Values.workers.gpu }}
            {{- if .Values.dataClaim }}
            - --benchmark-data=/work/data
            {{- end }}
            {{- range .Values.workers.args }}
            - {{ quote . }}
            {{- end }}
          resources: {{ toJson $resources }}
          volumeMounts:
            - { name: invite, mountPath: /secrets, readOnly: true }
            {{- include "fedmix.inputMounts" . | nindent 12 }}
      volumes:
        - name: invite
          secret: { secretName: {{ include "fedmix.revision" . }}-invite, defaultMode: 288 } # 0440
        {{- include "fedmix.inputVolumes" . | nindent 8 }}
{{- end }}
