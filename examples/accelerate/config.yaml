compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_processes: 2
safe_dist:
  timeout: 10m
