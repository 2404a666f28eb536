# Required: the image that you built from the Dockerfile, in a registry that the cluster can reach.
image: ""
imagePullSecrets: []

# A preset's name, or the name of one of `files`.
experiment: demo
# Overrides, each KEY=VALUE as for --set.
settings: []
# The run folder's name on the volume. Upgrading with the same name resumes the run.
run: run
# Small text files by name, such as an experiment, a model or a method, for every pod's folder.
files: {}
# A claim that holds the data, which every pod mounts read-only.
dataClaim: ""
# Variables for every container, as in a pod: [{ name: HF_ENDPOINT, value: "https://..." }].
env: []

coordinator:
  # The HOST:PORT in the invites, for sites outside the cluster. Empty means the Service.
  advertise: ""
  serviceType: ClusterIP
  storage: 10Gi
  storageClass: ""
  resources:
    requests: { cpu: 500m, memory: 2Gi }

workers:
  # 0 for a sites run, whose workers bring their own data.
  count: 2
  # Whether each worker is given one GPU.
  gpu: true
  # More options for `fedmix client`, such as --model=net.py:make or --method=mine.py:Mine.
  args: []
  # Seconds to wait for the coordinator.
  wait: 1800
  resources:
    requests: { cpu: "1", memory: 2Gi }
  nodeSelector: {}
  tolerations: []
