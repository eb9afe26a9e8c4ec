# A Dask cluster for the Dask Kubernetes operator. docs/deploy.md says how to use it.
apiVersion: kubernetes.dask.org/v1
kind: DaskCluster
metadata:
  name: commonsight
spec:
  scheduler:
    spec:
      automountServiceAccountToken: false
      containers:
        - name: scheduler
          image: commonsight:0.3.0  # Your registry's copy of the image.
          args: [dask, scheduler, --port, "8786", --no-dashboard, --dashboard-address, ":8787"]
          ports:
            - {name: tcp-comm, containerPort: 8786, protocol: TCP}
            - {name: http-dashboard, containerPort: 8787, protocol: TCP}
          readinessProbe:
            httpGet: {path: /health, port: http-dashboard}
          resources:
            requests: {cpu: 500m, memory: 1Gi}
          securityContext: {runAsNonRoot: true, allowPrivilegeEscalation: false}
    service:
      type: ClusterIP
      selector:
        dask.org/cluster-name: commonsight
        dask.org/component: scheduler
      ports:
        - {name: tcp-comm, port: 8786, targetPort: tcp-comm, protocol: TCP}
        - {name: http-dashboard, port: 8787, targetPort: http-dashboard, protocol: TCP}
  worker:
    replicas: 4
    spec:
      automountServiceAccountToken: false
      containers:
        - name: worker
          image: commonsight:0.3.0
          # The operator sets DASK_WORKER_NAME and DASK_SCHEDULER_ADDRESS.
          args: [dask, worker, --name, $(DASK_WORKER_NAME), --nthreads, "1", --no-dashboard]
          envFrom:
            - secretRef: {name: commonsight-s3}
          resources:
            requests: {cpu: "1", memory: 2Gi}
            limits: {memory: 4Gi}
          securityContext: {runAsNonRoot: true, allowPrivilegeEscalation: false}
---
# Whoever reaches Dask can run code on it. This admits its own pods, labelled clients and the operator.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: commonsight
spec:
  podSelector:
    matchLabels: {dask.org/cluster-name: commonsight}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {dask.org/cluster-name: commonsight}
        - podSelector:
            matchLabels: {commonsight-client: "true"}
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: dask-operator}
