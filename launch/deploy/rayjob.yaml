# A KubeRay job. The GPU nodes need NVIDIA driver 580 or later. Build one image for all nodes, with
# your recipe and prompts, and the library versions of
# `.venv/bin/pip freeze --exclude-editable > constraints.txt`:
#
#   FROM rayproject/ray:2.61.0-py314-gpu
#   COPY --chown=ray . /home/ray/voxrl
#   RUN pip install --constraint ~/voxrl/constraints.txt '/home/ray/voxrl[s3]'
#   RUN echo '{}' > ~/ray_bootstrap_config.yaml
#
# Replace the upper-case placeholders, then run `kubectl apply -f launch/deploy/rayjob.yaml`.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: voxrl
spec:
  entrypoint: >-
    voxrl train paper policy=s3://BUCKET/sft prompts=/data/PROMPTS.jsonl
    rollout.workers=8-32 --out s3://BUCKET/run
  runtimeEnvYAML: |
    env_vars:
      RAY_JOB_STOP_WAIT_TIME_S: "300"  # time to save a checkpoint after `ray job stop`
  backoffLimit: 3  # each retry creates a new cluster, on which the same command resumes
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: "2.61.0"
    enableInTreeAutoscaling: true
    authOptions:
      mode: token
    headGroupSpec:
      rayStartParams:
        num-cpus: "0"  # only the driver runs on the head node
      template:
        spec:
          # KubeRay deletes pods without stopping the job, so this hook makes the driver save first.
          terminationGracePeriodSeconds: 330
          containers:
            - name: head
              image: IMAGE
              lifecycle:
                preStop:
                  exec:
                    command:
                      - python
                      - -c
                      - |
                        import psutil
                        drivers = [p for p in psutil.process_iter(["name"]) if p.info["name"] == "voxrl"]
                        for driver in drivers:
                            driver.terminate()
                        psutil.wait_procs(drivers, timeout=300)
              resources:
                limits: {cpu: 4, memory: 32Gi}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 1
        minReplicas: 1
        maxReplicas: 4
        rayStartParams: {}
        template:
          spec:
            terminationGracePeriodSeconds: 330
            containers:
              - name: worker
                image: IMAGE
                lifecycle:
                  preStop:  # the learners must be alive while the driver saves
                    exec:
                      command:
                        - python
                        - -c
                        - |
                          import psutil
                          processes = psutil.process_iter(["name"])
                          learners = [p for p in processes if "ray::learner" in p.info["name"]]
                          psutil.wait_procs(learners, timeout=300)
                resources:
                  limits: {cpu: 64, memory: 512Gi, nvidia.com/gpu: 8}
