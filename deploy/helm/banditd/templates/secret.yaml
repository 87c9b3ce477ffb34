{{- with .Values.secret.values }}
{{- $_ := required "secret.values needs BANDITD_DATABASE_URL" .BANDITD_DATABASE_URL }}
{{- $_ := required "secret.values needs BANDITD_ADMIN_KEY" .BANDITD_ADMIN_KEY }}
{{- if $.Values.monitoring.enabled }}
{{- $_ := required "monitoring needs BANDITD_READER_KEY in secret.values" .BANDITD_READER_KEY }}
{{- end }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ include "banditd.secret" $ }}
  labels: {{- include "banditd.labels" $ | nindent 4 }}
data:
  {{- range $name, $value := . }}
  {{ $name }}: {{ b64enc $value | quote }}
  {{- end }}
{{- end }}
