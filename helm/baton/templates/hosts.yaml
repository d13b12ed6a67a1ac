{{- $cache := .Values.modelCache }}
{{- $replicas := dict
  "head" 1 "controller" (sub .Values.controller.replicas 1)
  "prefill" .Values.prefill.replicas "decode" .Values.decode.replicas }}
{{- range $component, $count := $replicas }}
{{- $isHead := eq $component "head" }}
{{- $role := ternary "controller" $component $isHead }}
{{- $isNode := ne $role "controller" }}
{{- /* A controller fetches only the tokenizer. */}}
{{- $hasClaim := and $isNode $cache.size (not $cache.existingClaim) }}
{{- $keysSecret := and (not $isNode) $.Values.auth.apiKeysSecret }}
{{- $httpsSecret := and (not $isNode) ($.Values.https).existingSecret }}
{{- $pod := dict "root" $ "component" $component "role" $role }}
{{- $ranks := include "baton.ranks" $pod | int }}
{{- if not $isNode }}
  {{- $_ := set $pod "annotations" (dict "prometheus.io/scrape" "true" "prometheus.io/port" "8000") }}
{{- end }}
{{- if $httpsSecret }}
  {{- $_ := set $pod.annotations "prometheus.io/scheme" "https" }}
{{- end }}
{{- if $isHead }}
  {{- $_ := set $pod.annotations "checksum/config" (include "baton.config" $ | sha256sum) }}
{{- end }}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  {{- include "baton.metadata" (list $ (print "-" $component)) | nindent 2 }}
spec:
  {{- if not (and $isNode $.Values.settings.autoscale) }}
  replicas: {{ int $count }}
  {{- end }}
  {{- include "baton.setSpec" $pod | nindent 2 }}
  {{- if eq $role "decode" }}
  # In an upgrade of the image, this lets the old controllers go before their last decode node does.
  minReadySeconds: 60
  {{- end }}
  template:
    metadata:
      {{- include "baton.podMetadata" $pod | nindent 6 }}
    spec:
      {{- include "baton.podSpec" $pod | nindent 6 }}
      # A host drains its controllers and then its nodes, each for up to the shutdown timeout.
      terminationGracePeriodSeconds: {{ dig "shutdown-timeout" 30 $.Values.settings | ceil | int | mul 2 | add 30 }}
      containers:
        - name: baton
          {{- include "baton.container" $pod | nindent 10 }}
          {{- if $isHead }}
          command: [baton, head, --config=/config/settings.yaml, --prefill=0, --decode=0]
          {{- else if gt $ranks 1 }}
          command: [baton, join, {{ include "baton.joinAddress" $ | quote }}, --{{ $role }}=1, --tensor-parallel-size={{ $ranks }}, --wait-for-version]
          {{- else }}
          command: [baton, join, {{ include "baton.joinAddress" $ | quote }}, --{{ ternary $role "controllers" $isNode }}=1, --wait-for-version]
          {{- end }}
          env:
            {{- include "baton.env" $pod | nindent 12 }}
          {{- if $isNode }}
          # It needs no liveness probe: the command restarts a node that hangs, and exits if it cannot go on. With no
          # startup probe either, a download may take as long as it needs.
          readinessProbe:
            exec:
              command: [test, -e, /tmp/ready]
            periodSeconds: 5
            timeoutSeconds: 5
          {{- else }}
          ports:
            - {name: http, containerPort: 8000}
            - {name: admin, containerPort: 8001}
          startupProbe:
            httpGet: {path: /live, port: http{{ if $httpsSecret }}, scheme: HTTPS{{ end }}}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 180
          # Not /health, or the loss of the only decode pod would take every controller out of the Service.
          readinessProbe:
            httpGet: {path: /ready, port: http{{ if $httpsSecret }}, scheme: HTTPS{{ end }}}
            # A controller whose turn it is to change fails this for 10 s before it stops listening.
            periodSeconds: 2
            timeoutSeconds: 5
          # Patient, so that the command has its own chance to restart the controller.
          livenessProbe:
            httpGet: {path: /live, port: http{{ if $httpsSecret }}, scheme: HTTPS{{ end }}}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 12
          # The Service goes on sending connections for a moment after a pod is told to stop.
          lifecycle:
            preStop:
              exec:
                command: [sleep, "5"]
          {{- end }}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
            - {name: shm, mountPath: /dev/shm}
            - {name: cache, mountPath: /cache}
            {{- if $isHead }}
            - {name: config, mountPath: /config, readOnly: true}
            {{- end }}
            {{- if $.Values.tls.enabled }}
            - {name: tls, mountPath: /tls, readOnly: true}
            {{- end }}
            {{- if $keysSecret }}
            - {name: rotating-keys, mountPath: /rotating-keys, readOnly: true}
            {{- end }}
            {{- if $httpsSecret }}
            - {name: https-certificate, mountPath: /https-certificate, readOnly: true}
            {{- end }}
            {{- range $.Values.volumeMounts }}
            - {{ toJson . }}
            {{- end }}
      volumes:
        - {name: tmp, emptyDir: {}}
        # Ray needs more than a container's 64 MiB, and NCCL passes data through here between GPUs that cannot reach each other.
        - {name: shm, emptyDir: {medium: Memory, sizeLimit: {{ ternary (mul $ranks 512) 0 (gt $ranks 1) | add 256 }}Mi}}
        {{- if $cache.existingClaim }}
        - {name: cache, persistentVolumeClaim: {claimName: {{ quote $cache.existingClaim }}}}
        {{- else if not $hasClaim }}
        - {name: cache, emptyDir: {}}
        {{- end }}
        {{- if $isHead }}
        - {name: config, configMap: {name: {{ include "baton.name" $ }}-config}}
        {{- end }}
        {{- if $.Values.tls.enabled }}
        {{- include "baton.tlsVolume" $ | nindent 8 }}
        {{- end }}
        {{- with $keysSecret }}
        - {name: rotating-keys, secret: {secretName: {{ quote . }}, defaultMode: 288}}  # 0440.
        {{- end }}
        {{- with $httpsSecret }}
        - {name: https-certificate, secret: {secretName: {{ quote . }}, defaultMode: 288}}  # 0440.
        {{- end }}
        {{- range $.Values.volumes }}
        - {{ toJson . }}
        {{- end }}
  {{- if $hasClaim }}
  volumeClaimTemplates:
    {{- include "baton.claim" (list $ "cache" $cache.size) | nindent 4 }}
  {{- end }}
{{- end }}
