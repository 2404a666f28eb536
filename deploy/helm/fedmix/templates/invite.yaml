{{- $name := include "fedmix.name" . }}
# Empty until the coordinator fills it in. It may change this one Secret, and nothing else.
apiVersion: v1
kind: Secret
metadata:
  name: {{ include "fedmix.revision" . }}-invite
  labels: {{- include "fedmix.labels" . | nindent 4 }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}-share-invite
  labels: {{- include "fedmix.labels" . | nindent 4 }}
data: {{- (.Files.Glob "files/share_invite.py").AsConfig | nindent 2 }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name }}-coordinator
  labels: {{- include "fedmix.labels" . | nindent 4 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $name }}-coordinator
  labels: {{- include "fedmix.labels" . | nindent 4 }}
rules:
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: [{{ include "fedmix.revision" . }}-invite]
    verbs: [patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ $name }}-coordinator
  labels: {{- include "fedmix.labels" . | nindent 4 }}
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}-coordinator }
subjects:
  - kind: ServiceAccount
    name: {{ $name }}-coordinator
    namespace: {{ .Release.Namespace | quote }}
