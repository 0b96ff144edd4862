# Values for the Helm chart of prometheus-adapter, which hands the queue's size to the autoscaler.
rules:
  custom:
    - seriesQuery: tgi_queue_size{namespace!="",pod!=""}
      resources:
        overrides:
          namespace: {resource: namespace}
          pod: {resource: pod}
      metricsQuery: max by (<<.GroupBy>>) (avg_over_time(tgi_queue_size{<<.LabelMatchers>>}[1m]))
