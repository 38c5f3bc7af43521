apiVersion: v2
name: seriatim
description: An LLM serving cluster on Ray, as a KubeRay RayService. The KubeRay operator must be installed.
type: application
version: 0.1.0
appVersion: "0.1.0"
kubeVersion: ">=1.27.0-0"
keywords: [llm, inference, ray, openai]
