self-hosted-runner:
  labels: [gpu]
