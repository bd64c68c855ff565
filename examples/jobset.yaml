# Trains on a TPU7x slice of eight chips on GKE. docs/tpu.md says what to fill in.
apiVersion: jobset.x-k8s.io/v1alpha2
kind: JobSet
metadata:
  name: meshwright
  annotations:
    alpha.jobset.sigs.k8s.io/exclusive-topology: cloud.google.com/gke-nodepool
spec:
  failurePolicy:
    maxRestarts: 10 # When one host fails, all start again, and the run resumes.
    rules:
      - name: badInput
        action: FailJobSet
        onJobFailureReasons: [PodFailurePolicy]
  replicatedJobs:
    - name: slice
      replicas: 1
      template:
        spec:
          completionMode: Indexed
          parallelism: 2 # This and the next are the number of hosts: the topology's chips, divided by four.
          completions: 2
          backoffLimit: 0
          podFailurePolicy:
            rules:
              - action: FailJob
                onExitCodes: { containerName: meshwright, operator: In, values: [2] } # Meshwright's status for bad input.
          template:
            spec:
              restartPolicy: Never
              terminationGracePeriodSeconds: 300 # On SIGTERM, the hosts save a checkpoint.
              serviceAccountName: SERVICE_ACCOUNT
              nodeSelector:
                cloud.google.com/gke-tpu-accelerator: tpu7x
                cloud.google.com/gke-tpu-topology: 2x2x2
              containers:
                - name: meshwright
                  image: IMAGE
                  args:
                    - finetune
                    - HuggingFaceTB/SmolLM2-135M
                    - gs://BUCKET/my_text.txt
                    - --out=gs://BUCKET/runs/mine
                  env:
                    - name: HF_TOKEN
                      valueFrom:
                        secretKeyRef: { name: hugging-face, key: token, optional: true }
                  ports:
                    - { containerPort: 8471, protocol: TCP } # libtpu's.
                    - { containerPort: 8482, protocol: TCP } # Meshwright's.
                  resources:
                    limits:
                      google.com/tpu: 4
