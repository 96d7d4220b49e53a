version: 1
op: GlobalAvgPool
