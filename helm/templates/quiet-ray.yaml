# Without this file in its home, a Ray head asks cloud metadata services where it runs.
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "seriatim.metadata" (dict "root" . "suffix" "-ray") | nindent 2 }}
data:
  ray_bootstrap_config.yaml: "{}"
