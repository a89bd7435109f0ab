safe_dist = dict(timeout="10m")

# The rest is an ordinary config.
model = dict(type="Line")
optim_wrapper = dict(optimizer=dict(type="SGD", lr=0.1))
train_cfg = dict(by_epoch=True, max_epochs=2)
train_dataloader = dict(
    dataset=dict(type="Points", count=64),
    sampler=dict(type="DefaultSampler"),
    collate_fn=dict(type="default_collate"),
    batch_size=4,
)
val_cfg = dict()
val_dataloader = dict(train_dataloader, sampler=dict(type="DefaultSampler", shuffle=False))
val_evaluator = dict(type="MeanError")
randomness = dict(seed=0)
work_dir = "work_dirs/line"
launcher = "pytorch"
