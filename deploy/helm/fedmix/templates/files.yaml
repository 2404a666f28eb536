apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "fedmix.name" . }}-files
  labels: {{- include "fedmix.labels" . | nindent 4 }}
data: {{ toJson .Values.files }}
