# Until this has run, the other Pods exit with "run `ebbtide db upgrade`" and are restarted.
apiVersion: batch/v1
kind: Job
metadata:
  name: ebbtide-migrate
spec:
  ttlSecondsAfterFinished: 60 # A Job cannot be edited, so it makes way for the next release's.
  template:
    spec:
      restartPolicy: OnFailure
      containers:
        - name: ebbtide
          image: ebbtide
          args: [db, upgrade]
