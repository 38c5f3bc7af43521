{{/* Refuses what would open the API further than was meant. */}}
{{- define "seriatim.checkExposure" -}}
{{- $service := .Values.service -}}
{{- if and (or .Values.ingress.enabled (ne $service.type "ClusterIP")) (not .Values.exposeWithoutApiKey) -}}
  {{- if not (include "seriatim.apiKey" . | fromJson).secretName -}}
    {{- fail "this would open the API beyond the cluster with no key: set apiKey.secretName, apiKey.generate or exposeWithoutApiKey" -}}
  {{- end -}}
  {{- /* A new key reaches only the next cluster, and the old one serves until that has loaded. */ -}}
  {{- range and .Release.IsUpgrade (lookup "v1" "Pod" .Release.Namespace "").items | default list -}}
    {{- $labels := .metadata.labels | default dict -}}
    {{- if and (eq (get $labels "app.kubernetes.io/instance") $.Release.Name) (eq (get $labels "app.kubernetes.io/component") "head") -}}
      {{- if not (contains `"name":"SERIATIM_API_KEY"` (toJson .spec.containers)) -}}
        {{- fail (printf "%s still serves with no key: upgrade with the key alone, and open the API once that pod has gone" .metadata.name) -}}
      {{- end -}}
    {{- end -}}
  {{- end -}}
{{- end -}}

{{- /* KubeRay would apply a new type only at some later upgrade, and new annotations never. */ -}}
{{- if and .Release.IsUpgrade (not $service.willRecreate) -}}
  {{- with lookup "ray.io/v1" "RayService" .Release.Namespace (include "seriatim.name" .) | dig "spec" "serveService" dict -}}
    {{- if ne (toJson (list .spec.type (.metadata.annotations | default dict))) (toJson (list $service.type $service.annotations)) -}}
      {{- fail (printf "KubeRay does not change a running Service: upgrade with service.willRecreate=true, and then run kubectl delete service %s" .metadata.name) -}}
    {{- end -}}
  {{- end -}}
{{- end -}}
{{- end -}}
