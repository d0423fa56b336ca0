"""The parts that training programs are made of, as source text. `;` separates statements.

A layer maps `x`, of [BATCH, WIDTH], to the same shape. Text before `=>` sets it up, and `@` is its own prefix.
"""


def _table(text):
    """From lines of `name: source`. An indented line goes on with the one before."""
    entries = (line.split(": ", 1) for line in text.strip().replace("\n    ", " ").splitlines())
    return {name: source.strip() for name, source in entries}


ACTIVATIONS = """
    ops.relu tanh sigmoid silu ops.relu6 ops.hardswish ops.sin ops.elu ops.Softplus() ops.GeLU()
    ops.leaky_relu ops.softsign
""".split()  # noqa: SIM905

# Each makes the first `x` from `data`, which is of the kind that it is named after.
STEMS = _table("""
vectors: @in = dense(FEATURES, WIDTH) => x = @in(data)
tokens: @table = embedding() => x = @table(data).mean(1)
tokens by index: @table = weight(TOKENS, WIDTH) => x = @table[data].sum(1)
tokens with attention: @table, @q, @k, @v = embedding(), dense(), dense(bias=False), dense(); @norm = layer_norm() =>
    t = @norm(@table(data)); s = softmax(ops.matmul(@q(t), @k(t).transpose(0, 2, 1)) * 0.3);
    x = (t + ops.matmul(s, @v(t)))[:, -1]
tokens by segment: @table = weight(TOKENS, WIDTH) =>
    counts = ops.unsorted_segment_sum(ops.ones((BATCH, WIDTH)), data[:, 0], TOKENS);
    x = ops.gather_nd(@table * (1 + counts), data[:, 1:2])
images: @conv, @norm, @out = conv(3, 4), nn.BatchNorm2d(4), dense(36, WIDTH); @pool = nn.MaxPool2d(2, 2) =>
    x = @out(@pool(ACT(@norm(@conv(data)))).reshape(BATCH, -1))
images with groups: @conv, @deep, @norm, @out = conv(3, 4), conv(4, 4, 2, 2), nn.GroupNorm(2, 4),
    dense(4, WIDTH) => x = @out(@deep(ACT(@norm(@conv(data)))).mean((2, 3)))
images with pools: @conv, @out = conv(3, 2), dense(26, WIDTH); @max, @mean = nn.MaxPool2d(3, 2, "same"),
    nn.AvgPool2d(3, 3) => y = ACT(@conv(data));
    x = @out(ops.cat((@max(y).reshape(BATCH, -1), @mean(y).reshape(BATCH, -1)), 1))
""")

PLAIN_LAYERS = _table("""
dense: @f = dense() => x = ACT(@f(x))
residual: @f, @g = dense(), dense() => x = x + @g(ACT(@f(x)))
layer norm: @norm = layer_norm() => x = @norm(x)
rms norm: @gain = weight(WIDTH) => x = x * ops.rsqrt((x * x).mean(-1, keep_dims=True) + 0.01) * (1 + @gain)
batch norm: @f, @norm = dense(bias=False), batch_norm(0.7) => x = @norm(@f(ops.sin(x)))
dropout: @drop = nn.Dropout(p=0.25) => x = ops.dropout(@drop(x), 0.125)
gate: @f = dense(WIDTH, 2 * WIDTH) => a, b = ops.split(@f(x), WIDTH, 1); x = a * sigmoid(b)
rotation: => x = x * 0.8 + ops.cat((-x[:, WIDTH // 2 :], x[:, : WIDTH // 2]), 1) * 0.6
stack: => x = ops.stack(ops.unstack(x * x + x, 1)[::-1], 1) * 0.5
extremes: => x = ops.maximum(x, ops.amin(x, 1, True) * 0.5) - x.amax(0) * 0.25 + ops.clamp(x, -0.5, 0.5)
scan: => x = ops.cumsum(x, 1) * 0.3 + ops.where(x > 0, x, ops.stop_gradient(x) * 0.5)
pick: => x = x + ops.gather_elements(x, 1, ops.argmax(x, 1, True)) * 0.25
""")

# Each program has at least one of these kinds.
LAYERS = {
    "shared weights": _table("""
shared layer: @f = dense() => x = @f(ACT(@f(x)))
tied transpose: @w = weight(WIDTH, WIDTH) => x = ops.matmul(ACT(ops.matmul(x, @w)), @w.T)
shared norm: @f, @norm = dense(bias=False), batch_norm() =>
    x = @norm(@f(tanh(@norm(ops.sin(x)))))
"""),
    "control flow": _table("""
branch: @f, @g = dense(), dense() => x = @f(x) if count % 2 == 0 else ACT(@g(x))
branch on values: @f = dense() => x = @f(x) if x[0, 0] > 0 else x * 0.5
loop on a tensor: @f = dense() => n = count % 2 + 1; while n > 0: x, n = tanh(@f(x)), n - 1
norm in a loop: @norm = batch_norm() => n = count % 2 + 1;
    while n > 0: x, n = @norm(ops.sin(x)) + 0.5, n - 1
unrolled loop: @f = dense() => for _ in range(3): x = x + tanh(@f(x)) * 0.5
"""),
    "updates in place": _table("""
running mean: @mean = state(WIDTH) => ops.assign(@mean, @mean * 0.5 + ops.stop_gradient(x.mean(0)) * 0.5); x = x - @mean
read before a write: @old = state(BATCH, WIDTH) => y = @old * 0.5; ops.assign(@old, ops.stop_gradient(x)); x = x + y
result of a write: @sum = state(BATCH, WIDTH) => x = ops.assign_add(@sum, x * 0.25) * x
swap: @a, @b = state(WIDTH), state(WIDTH) => a, b = @a + 0.1, @b * 0.9; ops.assign(@a, b); ops.assign(@b, a);
    x = x * @a + @b
write around a branch: @r = state(WIDTH) => ops.assign_add(@r, ops.stop_gradient(x[0]) * 0.1);
    y = x * 3 if count < 1 else x * 2; ops.assign_sub(@r, ops.stop_gradient(y[1]) * 0.1 - @r * 0.1);
    x = y * 0.4 + @r
slices after a branch: @r = state(WIDTH) => ops.assign_add(@r, ops.stop_gradient(x[0]) * 0.1);
    y = x * 3 if count < 1 else x * 2; ops.assign_sub(@r, ops.cat((@r[1:], @r[:1])) * 0.1); x = y * 0.4 + @r
cache: @cache = state(4, WIDTH) => @cache[count] = ops.stop_gradient(x[0]); x = x + @cache.mean(0)
"""),
    "vmap": _table("""
vmap of a fill: => x = ms.vmap(ops.masked_fill)(x * 1.5, x > 0.3, ops.stop_gradient(x[:, 0])) + x
vmap of a layer: @w = weight(WIDTH, WIDTH) => x = ms.vmap(project, (0, None))(x, @w)
vmap of segments: => y = ops.stop_gradient(x);
    x = x + ops.stop_gradient(ms.vmap(segment_sums)(y, (y * 9).abs().astype(ms.int32) % WIDTH)) * 0.5
vmap of a gather: => x = ms.vmap(picked)(x, ops.stop_gradient(x * 9).abs().astype(ms.int32) % WIDTH)
vmap of a gradient: => x = x + ms.vmap(ms.grad(energy))(x) * 0.25
"""),
    "recompute": _table("""
recomputed block: @f = nn.SequentialCell(dense(), nn.GELU(), dense(), layer_norm()); @f.recompute() => x = x + @f(x)
recomputed norm: @f = nn.SequentialCell(nn.Softsign(), dense(bias=False), batch_norm());
    @f.recompute() => x = @f(x)
recomputed op: @exp = precise(ops.Exp().recompute()) => x = @exp(-x * x) + x
"""),
    "second derivatives": _table("""
slope: @f = nn.SequentialCell(dense(), Function(tanh), dense(bias=False)) => x = x + ms.grad(@f)(x)
slope of a join: => x = x + ms.grad(joined)(x) * 0.25
slope of a softmax: @f = nn.SequentialCell(dense(), Function(softmax), dense(WIDTH, 1, False)) => x = x + ms.grad(@f)(x)
"""),
}

# Layers that only an eager program can have.
HABITS = _table("""
counter: @calls = 0 => @calls += 1; x = x * (1 + 0.1 * @calls)
noise from NumPy: => x = x + draw(BATCH, WIDTH, scale=0.1)
layer that is sometimes left out: @f = dense() => x = x + @f(x) if random.random() < 0.7 else x
state from the last step: @last = draw(BATCH, WIDTH) => x = x + @last * 0.5; @last = ops.stop_gradient(x)
value read once: @calls = 0 => @calls += 1; x = x + (0.1 * x.asnumpy()[0, 0].item() if @calls == 3 else 0.1)
hook: @f = dense(); @f.register_forward_hook(lambda cell, given, result: result * 0.5) => x = @f(x)
sum in place: => y = x * 0.5; y += ops.sin(x); y -= 0.25; x = y
row set in place: => y = x * 1; y[0] = x[1] * 2; x = y
loop over rows: => x = ops.stack([row * (n + 1) * 0.3 for n, row in enumerate(x)])
target with no gradient: @f = dense() => with ms._no_grad(): y = @f(x); x = x - y * 0.5
mint: @f = dense() => x = ms.mint.nn.functional.linear(ms.mint.sub(x, 0.5), @f.weight, @f.bias)
""")

# Each sets `loss` from `out`, of shape [BATCH, CLASSES], and the integers `labels`.
LOSSES = _table("""
cross entropy: @loss = nn.CrossEntropyLoss() => loss = @loss(out, labels)
smoothed: @loss = nn.CrossEntropyLoss(label_smoothing=0.1) => loss = @loss(out, labels)
sparse softmax: @loss = nn.SoftmaxCrossEntropyWithLogits(True, "mean") => loss = @loss(out, labels)
by hand: => loss = -ops.gather_elements(ops.log_softmax(out), 1, labels[:, None]).mean()
squares: @loss = nn.MSELoss() => loss = @loss(out, ops.one_hot(labels, CLASSES).astype(ms.float32))
logits: @loss = nn.BCEWithLogitsLoss() => loss = @loss(out, ops.one_hot(labels, CLASSES).astype(ms.float32))
""")

# They take `groups` and `rate`. A large epsilon keeps a gradient that is only rounding from becoming a whole step.
# Lamb, LARS and thor have no kernel on the CPU.
OPTIMIZERS = _table("""
Adam: nn.Adam(groups, rate, eps=1e-3)
Momentum: nn.Momentum(groups, rate, 0.9)
AdamWeightDecay: nn.AdamWeightDecay(groups, rate, eps=1e-3, weight_decay=0.1)
SGD: nn.SGD(groups, rate, 0.9, 0.1, weight_decay=0.01)
LazyAdam: nn.LazyAdam(groups, rate, eps=1e-3)
RMSProp: nn.RMSProp(groups, rate, momentum=0.5, epsilon=1e-4, centered=True)
Adam with Nesterov: nn.Adam(groups, rate, eps=1e-3, use_nesterov=True, weight_decay=0.1, loss_scale=2.0)
Adam with AMSGrad: nn.Adam(groups, rate, eps=1e-3, use_amsgrad=True)
AdamOffload: nn.AdamOffload(groups, rate, eps=1e-3)
Momentum with Nesterov: nn.Momentum(groups, rate, 0.9, 0.01, use_nesterov=True)
SGD with Nesterov: nn.SGD(groups, rate, 0.9, nesterov=True)
ASGD: nn.ASGD(groups, rate, t0=1.0)
Rprop: nn.Rprop(groups, rate)
FTRL: nn.FTRL(groups, 0.1, rate, l1=0.001)
ProximalAdagrad: nn.ProximalAdagrad(groups, 0.1, rate, l2=0.01)
Adagrad: nn.Adagrad(groups, 0.1, rate)
AdaFactor: nn.AdaFactor(groups, rate, eps=(1e-6, 1e-3), beta1=0.9, relative_step=False)
AdaMax: nn.AdaMax(groups, rate, eps=1e-3)
Adadelta: nn.Adadelta(groups, rate, epsilon=1e-2)
optim.Adam: optim.Adam(groups, rate, eps=1e-3, weight_decay=0.1)
optim.AdamW: optim.AdamW(groups, rate, eps=1e-3, amsgrad=True)
optim.SGD: optim.SGD(groups, rate, 0.9, nesterov=True)
optim.Adadelta: optim.Adadelta(groups, rate, eps=1e-2)
optim.Adagrad: optim.Adagrad(groups, rate, 0.1, eps=1e-3)
optim.ASGD: optim.ASGD(groups, rate, t0=1.0)
optim.Adamax: optim.Adamax(groups, rate, eps=1e-3)
optim.RMSprop: optim.RMSprop(groups, rate, eps=1e-3, momentum=0.5)
optim.Rprop: optim.Rprop(groups, rate)
optim.RAdam: optim.RAdam(groups, rate, eps=1e-3)
optim.NAdam: optim.NAdam(groups, rate, eps=1e-3)
""")

RATES = _table("""
list: [0.05, 0.04, 0.02, 0.03]
constant: 0.05
cosine: nn.CosineDecayLR(0.01, 0.05, 4)
tensor: ms.Tensor([0.02, 0.05, 0.04, 0.01], ms.float32)
warm-up: nn.WarmUpLR(0.05, 2)
exponential: nn.ExponentialDecayLR(0.05, 0.5, 2, True)
piecewise: nn.piecewise_constant_lr([1, 4], [0.05, 0.02])
polynomial: nn.PolynomialDecayLR(0.05, 0.01, 2, 0.5, True)
inverse: nn.InverseDecayLR(0.05, 0.5, 1)
natural: nn.NaturalExpDecayLR(0.05, 0.5, 2)
cosine list: nn.cosine_decay_lr(0.01, 0.05, 4, 1, 4)
""")
# For the optimizers of `optim`, whose rate is changed from outside.
SCHEDULERS = _table("""
StepLR: StepLR(optimizer, 1, 0.5)
LinearLR: LinearLR(optimizer, 0.5, 1.0, 3)
ExponentialLR: ExponentialLR(optimizer, 0.7)
CosineAnnealingLR: CosineAnnealingLR(optimizer, 4)
LambdaLR: LambdaLR(optimizer, lambda step: 1 / (1 + step))
MultiStepLR: MultiStepLR(optimizer, [1, 3], 0.5)
PolynomialLR: PolynomialLR(optimizer, 5, 2.0)
""")

GROUPS = _table("""
no groups: weights
groups with decay: [{"params": weights[::2], "weight_decay": 0.05}, {"params": weights[1::2]}]
groups with rates: [{"params": weights[::2], "lr": 0.02}, {"params": weights[1::2]}]
""")

CLIPS = _table("""
no clipping: slopes
clipping by global norm: ops.clip_by_global_norm(slopes, 0.5)
clipping by value: ops.clip_by_value(slopes, -0.1, 0.1)
clipping by norm: ops.clip_by_norm(slopes, 0.5)
""")

# Each defines `step(data, labels, count)`, which gives the loss. Any further state goes into `kept`.
STEPS = {
    "TrainOneStepCell": """
        ms.set_context(mode=ms.GRAPH_MODE)
        step = nn.TrainOneStepCell(net, optimizer).set_train()
    """,
    "jit": """
        @ms.jit
        def step(data, labels, count):
            loss, slopes = gradient(data, labels, count)
            optimizer(CLIP)
            return loss
    """,
    "Model.train with a fixed loss scale": """
        ms.set_context(mode=ms.GRAPH_MODE)
        model = ms.Model(nn.TrainOneStepCell(net, optimizer, sens=2.0))

        def step(*batch):
            losses, names = [], ["data", "labels", "count"]
            source = ms.dataset.GeneratorDataset([[x.asnumpy() for x in batch]], names, shuffle=False)
            keep = ms.train.LambdaCallback(on_train_step_end=lambda run: losses.append(run.original_args().net_outputs))
            model.train(1, source, keep)
            return losses[0]
    """,
    "a cell of one's own": """
        ms.set_context(mode=ms.GRAPH_MODE)

        class Step(nn.Cell):
            def __init__(self):
                super().__init__()
                self.net, self.optimizer, self.means = net, optimizer, optimizer_weights.clone("mean")

            def construct(self, data, labels, count):
                loss, slopes = ms.value_and_grad(self.net, None, optimizer_weights)(data, labels, count)
                loss = ops.depend(loss, self.optimizer(CLIP))
                for mean, now in zip(self.means, optimizer_weights):
                    ops.assign(mean, mean * 0.9 + now * 0.1)
                return loss

        step = Step().set_train()
        kept += step.means
    """,
    "dynamic loss scaling": """
        scaler = ms.amp.DynamicLossScaler(2.0**10, 2, 2)
        kept += [scaler.scale_value, scaler.counter]

        def scaled_loss(data, labels, count):
            return scaler.scale(net(data, labels, count))

        @ms.jit
        def step(data, labels, count):
            loss, slopes = ms.value_and_grad(scaled_loss, None, optimizer_weights)(data, labels, count)
            loss, slopes = scaler.unscale(loss), scaler.unscale(slopes)
            is_finite = ms.amp.all_finite(slopes)
            if is_finite:
                optimizer(CLIP)
            scaler.adjust(is_finite)
            return loss
    """,
    "an eager gradient of a jit function": """
        @ms.jit
        def forward(data, labels, count):
            return net(data, labels, count)

        def step(*batch):
            loss, slopes = ms.value_and_grad(forward, None, optimizer_weights)(*batch)
            optimizer(CLIP)
            return loss
    """,
    "accumulation": """
        sums = optimizer_weights.clone("sum", "zeros")
        kept += sums

        @ms.jit
        def step(data, labels, count):
            loss, new = gradient(data, labels, count)
            for total, slope in zip(sums, new):
                ops.assign_add(total, slope)
            if count % 2 == 1:
                slopes = ops.HyperMap()(halved, sums)
                optimizer(CLIP)
                for total in sums:
                    ops.assign(total, ops.zeros_like(total))
            return loss
    """,
}
