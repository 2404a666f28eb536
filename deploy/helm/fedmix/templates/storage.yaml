{{- $name := include "fedmix.name" . }}
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: {{ $name }}-storage
  labels: {{- include "fedmix.labels" . | nindent 4 }}
  annotations:
    helm.sh/resource-policy: keep # uninstalling loses no results
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: { storage: {{ quote .Values.coordinator.storage }} }
  {{- with .Values.coordinator.storageClass }}
  storageClassName: {{ quote . }}
  {{- end }}
---
# A finished pod runs no command, so scale this up to copy results off the volume.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}-results
  labels: {{- include "fedmix.labels" . | nindent 4 }}
spec:
  replicas: 0
  selector:
    matchLabels:
      {{- include "fedmix.labels" . | nindent 6 }}
      app.kubernetes.io/component: results
  template:
    metadata:
      labels:
        {{- include "fedmix.labels" . | nindent 8 }}
        app.kubernetes.io/component: results
    spec:
      {{- include "fedmix.pod" . | nindent 6 }}
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 1
      containers:
        - name: results
          {{- include "fedmix.container" . | nindent 10 }}
          command: [sleep, infinity]
          volumeMounts:
            - { name: storage, mountPath: /work/runs, subPath: runs, readOnly: true }
      volumes:
        - name: storage
          persistentVolumeClaim: { claimName: {{ $name }}-storage }
