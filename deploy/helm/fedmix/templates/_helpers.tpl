{{- define "fedmix.name" -}}
{{ .Release.Name | trunc 40 | trimSuffix "-" }}
{{- end }}

{{/* A Job cannot be changed, so each revision has its own, and its own invite with no old mark. */}}
{{- define "fedmix.revision" -}}
{{ include "fedmix.name" . }}-{{ .Release.Revision }}
{{- end }}

{{- define "fedmix.labels" -}}
app.kubernetes.io/name: fedmix
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "fedmix.pod" -}}
enableServiceLinks: false
imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
securityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: { type: RuntimeDefault }
{{- end }}

{{- define "fedmix.container" -}}
image: {{ required "Set image to the one that you built and pushed." .Values.image | quote }}
env: {{ toJson .Values.env }}
securityContext:
  allowPrivilegeEscalation: false
  capabilities: { drop: [ALL] }
{{- end }}

{{/* Bad input, a refusal, failed tasks and divergence would only happen again. */}}
{{- define "fedmix.failurePolicy" -}}
podFailurePolicy:
  rules:
    - action: Ignore
      onPodConditions: [{ type: DisruptionTarget, status: "True" }]
    - action: FailJob
      onExitCodes: { operator: In, values: [2, 4, 5, 6] }
{{- end }}

{{- define "fedmix.inputMounts" -}}
- { name: files, mountPath: /work/files, readOnly: true }
{{- if .Values.dataClaim }}
- { name: data, mountPath: /work/data, readOnly: true }
{{- end }}
{{- end }}

{{- define "fedmix.inputVolumes" -}}
- name: files
  configMap: { name: {{ include "fedmix.name" . }}-files }
{{- with .Values.dataClaim }}
- name: data
  persistentVolumeClaim: { claimName: {{ quote . }}, readOnly: true }
{{- end }}
{{- end }}
