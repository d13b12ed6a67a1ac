{{/* The head's config file. Every other pod gets its settings from the head. */}}
{{- define "baton.config" -}}
{{- $config := dict "model" .Values.model "cluster-name" (print .Release.Namespace "." (include "baton.name" .)) }}
{{- $endpoints := .Values.etcd.endpoints | default list }}
{{- if .Values.etcd.enabled }}
  {{- range until 3 }}
    {{- $endpoints = append $endpoints (printf "https://%s:2379" (include "baton.host" (list $ (print "etcd-" .)))) }}
  {{- end }}
{{- end }}
{{- with $endpoints }}
  {{- $_ := set $config "etcd" (join "," .) }}
{{- end }}
{{- if .Values.auth.apiKeysSecret }}
  {{- $_ := set $config "api-key-file" "/rotating-keys/api-keys" }}
{{- end }}
{{- if (.Values.https).existingSecret }}
  {{- $_ := set $config "ssl-certfile" "/https-certificate/tls.crt" }}
  {{- $_ := set $config "ssl-keyfile" "/https-certificate/tls.key" }}
{{- end }}
{{- if .Values.settings.autoscale }}
  {{- $_ := set $config "autoscaler" "external" }}
{{- end }}
{{- range $key, $value := .Values.settings }}
  {{- $_ := set $config $key $value }}
{{- end }}
{{- toYaml $config }}
{{- end }}

{{/* Takes root, component and role. */}}
{{- define "baton.env" -}}
{{- $values := .root.Values -}}
- {name: HOME, value: /tmp}
# Python needs a name for a user whom the image does not list.
- {name: USER, value: baton}
- {name: XDG_CACHE_HOME, value: /cache}
- name: BATON_NODE_ADDRESS
  valueFrom:
    fieldRef: {fieldPath: status.podIP}
- name: BATON_CLUSTER_TOKEN
  valueFrom:
    secretKeyRef: {name: {{ include "baton.authSecret" .root | quote }}, key: cluster-token}
{{- if and (eq .component "head") $values.auth.requireApiKey (not $values.auth.apiKeysSecret) }}
- name: BATON_API_KEY
  valueFrom:
    secretKeyRef: {name: {{ include "baton.authSecret" .root | quote }}, key: api-key}
{{- end }}
{{- if eq .role "controller" }}
# Not the pod's address, which `kubectl port-forward` does not dial, and which would make a new head's settings differ.
- {name: BATON_HOST, value: 0.0.0.0}
{{- else }}
- {name: BATON_READY_FILE, value: /tmp/ready}
{{- end }}
{{- with get $values.settings "log-format" }}
# A pod logs before it has heard from the head.
- {name: BATON_LOG_FORMAT, value: {{ quote . }}}
{{- end }}
{{- if $values.tls.enabled }}
- {name: BATON_TLS_CERT, value: /tls/tls.crt}
- {name: BATON_TLS_KEY, value: /tls/tls.key}
- {name: BATON_TLS_CA, value: /tls/ca.crt}
- {name: BATON_TLS_SERVER_NAME, value: {{ include "baton.tlsName" . }}}
{{- end }}
{{- range $values.env }}
- {{ toJson . }}
{{- end }}
{{- end }}
