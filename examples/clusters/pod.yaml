apiVersion: v1
kind: Pod
metadata:
  name: train
spec:
  restartPolicy: Never
  containers:
    - name: train
      image: your-image
      command: [torchrun, --standalone, --nproc-per-node=gpu, train.py]
      terminationMessagePolicy: FallbackToLogsOnError
      env:
        - {name: SAFE_DIST, value: "1"}
        - {name: SAFE_DIST_REPORT_DIR, value: /reports}
        - {name: TMPDIR, value: /scratch}
      resources:
        limits: {nvidia.com/gpu: 8}
      volumeMounts:
        - {name: shm, mountPath: /dev/shm}
        - {name: scratch, mountPath: /scratch}
        - {name: reports, mountPath: /reports}
  volumes:
    - {name: shm, emptyDir: {medium: Memory, sizeLimit: 16Gi}}
    - {name: scratch, emptyDir: {}}
    - {name: reports, persistentVolumeClaim: {claimName: reports}}
