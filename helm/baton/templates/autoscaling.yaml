{{- /* Each role's pods follow baton_wanted_nodes. Every controller repeats that figure, so the query takes its most. */}}
{{- $scaling := .Values.autoscaling | default dict }}
{{- if has $scaling.kind (list "keda" "hpa") }}
{{- $most := .Values.settings.autoscale | splitList ":" | last | int }}
{{- range $role := list "prefill" "decode" }}
{{- $name := print (include "baton.name" $) "-" $role }}
{{- $cluster := dig "cluster-name" (print $.Release.Namespace "." (include "baton.name" $)) $.Values.settings }}
{{- /* The planner has already waited for calm. */}}
{{- $behavior := dict "scaleDown" (dict "stabilizationWindowSeconds" 0) }}
---
{{- if eq $scaling.kind "keda" }}
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  {{- include "baton.metadata" (list $ (print "-" $role)) | nindent 2 }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: StatefulSet, name: {{ $name }}}
  minReplicaCount: {{ ternary 1 0 (eq $role "decode") }}
  maxReplicaCount: {{ $most }}
  pollingInterval: 10
  cooldownPeriod: 10
  advanced:
    horizontalPodAutoscalerConfig:
      behavior: {{ toJson $behavior }}
  triggers:
    - type: prometheus
      metricType: AverageValue
      metadata:
        serverAddress: {{ quote $scaling.prometheus }}
        query: {{ printf "max(baton_wanted_nodes{cluster_name=%q,role=%q})" (toString $cluster) $role | quote }}
        threshold: "1"
        # While no controller reports, the pods stay.
        ignoreNullValues: "false"
{{- else }}
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  {{- include "baton.metadata" (list $ (print "-" $role)) | nindent 2 }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: StatefulSet, name: {{ $name }}}
  # An HPA cannot go to 0, so each role leaves the other one pod.
  minReplicas: 1
  maxReplicas: {{ sub $most 1 }}
  behavior: {{ toJson $behavior }}
  metrics:
    - type: External
      external:
        metric:
          name: baton_wanted_nodes
          selector:
            matchLabels: {cluster_name: {{ quote $cluster }}, role: {{ $role }}}
        target: {type: AverageValue, averageValue: "1"}
{{- end }}
{{- end }}
{{- end }}
