{{- /* Refuses what the schema cannot word well. It makes no object. */}}
{{- $etcd := .Values.etcd }}
{{- $tls := .Values.tls }}

{{- /* A StatefulSet's name has at most 52 characters, of which "-controller" takes 11. */}}
{{- if not (regexMatch "^[a-z][a-z0-9-]{0,40}$" (include "baton.name" .)) }}
  {{- fail (printf "%s cannot name the release's objects. It must start with a letter, and have no dot and at most 41 characters." (include "baton.name" .)) }}
{{- end }}

{{- if and $etcd.enabled $etcd.endpoints }}
  {{- fail "etcd.endpoints contradicts etcd.enabled. To use your own etcd, set etcd.enabled to false." }}
{{- end }}
{{- if and $etcd.enabled (not $tls.enabled) }}
  {{- fail "Without TLS, the chart's etcd would be open to all. Set etcd.enabled to false too, and the head runs a private one." }}
{{- end }}
{{- if and .Values.auth.apiKeysSecret (or (not .Values.auth.requireApiKey) (hasKey .Values.settings "api-key-file")) }}
  {{- fail "auth.apiKeysSecret contradicts settings.api-key-file, and auth.requireApiKey set to false. Keep only one." }}
{{- end }}
{{- if and $tls.existingSecret (not $tls.enabled) }}
  {{- fail "tls.existingSecret contradicts tls.enabled, which is false. Drop one of them." }}
{{- end }}
{{- if and $tls.enabled (eq (toString (get .Values.settings "kv-transport")) "nixl") }}
  {{- fail "settings.kv-transport is nixl, which cannot encrypt, and so contradicts tls.enabled. Use grpc, or set tls.enabled and etcd.enabled to false." }}
{{- end }}
{{- range $etcd.endpoints }}
  {{- if contains "@" . }}
    {{- fail "A login in etcd.endpoints would be stored in a ConfigMap. Set BATON_ETCD from a Secret, under env." }}
  {{- end }}
  {{- if and (hasPrefix "https://" (lower .)) (not $tls.existingSecret) }}
    {{- fail "An etcd with https:// needs tls.existingSecret, with a certificate that it accepts and the authority that signed its own." }}
  {{- end }}
{{- end }}
{{- if and .Values.networkPolicy.clients (not .Values.networkPolicy.enabled) }}
  {{- fail "networkPolicy.clients contradicts networkPolicy.enabled, which is false. Drop one of them." }}
{{- end }}

{{- with .Values.serviceAccount }}
  {{- if and .annotations (not .create) }}
    {{- fail "serviceAccount.annotations needs serviceAccount.create. Annotate an account of your own yourself." }}
  {{- end }}
{{- end }}

{{- range $role := list "controller" "prefill" "decode" "etcd" }}
  {{- range keys ((get $.Values $role).podLabels | default dict) }}
    {{- if has . (list "app.kubernetes.io/name" "app.kubernetes.io/instance" "app.kubernetes.io/component" "baton-role") }}
      {{- fail (printf "%s.podLabels cannot hold %s, by which the chart selects its pods." $role .) }}
    {{- end }}
  {{- end }}
{{- end }}

{{- $volumes := list }}
{{- range .Values.volumes }}
  {{- if has .name (list "tmp" "shm" "cache" "config" "tls" "rotating-keys" "https-certificate") }}
    {{- fail (printf "volumes cannot hold one named %s, since the chart has its own. Choose another name." .name) }}
  {{- end }}
  {{- $volumes = append $volumes .name }}
{{- end }}
{{- range .Values.volumeMounts }}
  {{- if not (has .name $volumes) }}
    {{- fail (printf "volumeMounts names %s, which is not among the volumes." .name) }}
  {{- end }}
  {{- if has (clean .mountPath) (list "/tmp" "/dev/shm" "/cache" "/config" "/tls" "/rotating-keys" "/https-certificate") }}
    {{- fail (printf "volumeMounts cannot use %s, where the chart has a volume. Choose another path." .mountPath) }}
  {{- end }}
{{- end }}

{{- range list .Values.prefill .Values.decode }}
  {{- if and (dig "resources" "limits" "nvidia.com/gpu" 0 .) (ne (toString $.Values.settings.device) "cuda") }}
    {{- fail "The nodes ask for GPUs, so set settings.device to cuda. The head has none, and would choose a CPU's defaults." }}
  {{- end }}
{{- end }}

{{- range $role := list "prefill" "decode" }}
  {{- $ranks := include "baton.ranks" (dict "root" $ "role" $role) | int }}
  {{- $gpus := dig "resources" "limits" "nvidia.com/gpu" $ranks (get $.Values $role) }}
  {{- if lt (int $gpus) $ranks }}
    {{- fail (printf "%s.tensorParallelSize is %d, but its pods ask for %v GPUs. Drop that limit, and they get one for each rank." $role $ranks $gpus) }}
  {{- end }}
  {{- if regexMatch "(?i)tensor.parallel.size" (get $.Values.settings (print $role "-set") | toJson) }}
    {{- fail (printf "settings.%s-set cannot hold tensor-parallel-size. Use the value %s.tensorParallelSize." $role $role) }}
  {{- end }}
{{- end }}
{{- if hasKey .Values.controller "tensorParallelSize" }}
  {{- fail "controller.tensorParallelSize cannot be set, since a controller runs no model." }}
{{- end }}

{{- $scaler := (.Values.autoscaling).kind | default "none" }}
{{- if ne (empty .Values.settings.autoscale) (eq $scaler "none") }}
  {{- fail "settings.autoscale and autoscaling.kind need each other. The first bounds the pods, and the second says who starts them." }}
{{- end }}
{{- if ne (empty (.Values.autoscaling).prometheus) (ne $scaler "keda") }}
  {{- fail "autoscaling.prometheus and the autoscaling.kind keda need each other." }}
{{- end }}
{{- with .Values.settings.autoscale }}
  {{- $bounds := splitList ":" . }}
  {{- if or (gt (int (first $bounds)) (int (last $bounds))) (lt (int (last $bounds)) 2) }}
    {{- fail "settings.autoscale is MIN:MAX. MAX must be at least MIN, and at least 2, since each role starts with a pod." }}
  {{- end }}
  {{- if eq (toString (get $.Values.settings "role-switching")) "true" }}
    {{- fail "settings.role-switching contradicts settings.autoscale here, since an autoscaler counts each role's pods. Drop one." }}
  {{- end }}
  {{- if eq (toString (get $.Values.settings "enable-metrics")) "false" }}
    {{- fail "settings.autoscale needs the metrics, and settings.enable-metrics is false." }}
  {{- end }}
{{- end }}

{{- if eq (toString (get .Values.settings "prefill")) "auto" }}
  {{- fail "settings.prefill cannot be auto, since each pod runs one node. Use the values prefill.replicas and decode.replicas." }}
{{- end }}
{{- $instead := dict
  "model" "model" "prefill" "prefill.replicas" "decode" "decode.replicas" "controllers" "controller.replicas"
  "tensor-parallel-size" "prefill.tensorParallelSize or decode.tensorParallelSize"
  "api-key" "auth.existingSecret" "cluster-token" "auth.existingSecret" "etcd" "etcd.endpoints"
  "tls-cert" "tls.existingSecret" "tls-key" "tls.existingSecret" "tls-ca" "tls.existingSecret"
  "ssl-certfile" "https.existingSecret" "ssl-keyfile" "https.existingSecret" }}
{{- range keys .Values.settings }}
  {{- if hasKey $instead . }}
    {{- fail (printf "settings.%s cannot be set. Use the value %s." . (get $instead .)) }}
  {{- else if has . (list "host" "port" "admin-port" "node-address" "ray-address" "ready-file" "tls-server-name" "autoscaler") }}
    {{- fail (printf "settings.%s cannot be set, since the chart decides it." .) }}
  {{- end }}
{{- end }}
