"""PyTorch twins of the example models, with PyTorch's own attention and fused optimizers.

Each function takes the sizes of the example model, and gives the loss as a function of nothing, and the optimizers.
"""

import torch
from torch import nn
from torch.nn import functional


def _classified(net, inputs, classes, *batch):
    labels = torch.randint(classes, batch)
    return lambda: functional.cross_entropy(net(inputs), labels)


def perceptron(batch, features, width):
    net = nn.Sequential(
        nn.Linear(features, width), nn.GELU("tanh"), nn.Linear(width, width), nn.Tanh(), nn.Linear(width, 10)
    )
    return _classified(net, torch.randn(batch, features), 10, batch), [torch.optim.Adam(net.parameters(), fused=True)]


class Call(nn.Module):
    """A function of `x` and of these layers."""

    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, x):
        return self.function(x, *self.layers)


def _normed(before, after, window, stride=1, groups=1):
    convolution = nn.Conv2d(before, after, window, stride, window // 2, groups=groups, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(after))


def _image_step(layers, channels, batch, side, **options):
    net = nn.Sequential(*layers, Call(lambda x: x.mean((2, 3))), nn.Linear(channels, 10))
    optimizer = torch.optim.SGD(net.parameters(), momentum=0.9, fused=True, **options)
    return _classified(net, torch.randn(batch, 3, side, side), 10, batch), [optimizer]


def _residual(branch, shortcut):
    return Call(lambda x, branch, shortcut: torch.relu(branch(x) + shortcut(x)), branch, shortcut)


def convnet(batch, side, channels):
    layers = [_normed(3, channels, 3), nn.ReLU(), _residual(_normed(channels, channels, 3), nn.Identity())]
    layers += [nn.MaxPool2d(2), _normed(channels, 2 * channels, 3), nn.ReLU()]
    return _image_step(layers, 2 * channels, batch, side, lr=0.02, weight_decay=1e-4)


def resnet(batch, side, channels, blocks):
    layers, before = [_normed(3, channels, 3), nn.ReLU()], channels
    for after in [channels * factor for factor in (1, 2, 4) for _ in range(blocks)]:
        stride = after // before
        branch = nn.Sequential(_normed(before, after, 3, stride), nn.ReLU(), _normed(after, after, 3))
        layers.append(_residual(branch, nn.Identity() if stride == 1 else _normed(before, after, 1, stride)))
        before = after
    return _image_step(layers, before, batch, side, lr=0.002, nesterov=True)


def mobile(batch, side, stages):
    before = stages[0][0]
    layers = [_normed(3, before, 3, 2), nn.Hardswish()]
    for after, stride in stages:
        wide = 4 * before
        branch = nn.Sequential(
            *(_normed(before, wide, 1), nn.ReLU6(), _normed(wide, wide, 3, stride, wide), nn.ReLU6()),
            _normed(wide, after, 1),
        )
        layers.append(Call(lambda x, branch: x + branch(x), branch) if stride == 1 and before == after else branch)
        before = after
    return _image_step(layers, before, batch, side, lr=0.002)


def _attend(heads, query, key, value, turn=lambda x: x, **options):
    q, k, v = (x.unflatten(2, (heads, -1)).transpose(1, 2) for x in (query, key, value))
    return functional.scaled_dot_product_attention(turn(q), turn(k), v, **options).transpose(1, 2).flatten(2)


def _feed(width, approximate):
    return nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(approximate), nn.Linear(4 * width, width))


def _language_step(layers, batch, length, width, vocabulary, has_bias, rate):
    net = nn.Sequential(
        nn.Embedding(vocabulary, width), *layers, nn.Flatten(0, 1), nn.Linear(width, vocabulary, has_bias)
    )
    loss = _classified(net, torch.randint(vocabulary, (batch, length)), vocabulary, batch * length)
    return loss, [torch.optim.AdamW(net.parameters(), rate, fused=True)]


def transformer(batch, length, width, heads, vocabulary):
    def block(x, first, second, query, key, value, merge, feed):
        normal = first(x)
        x = x + merge(_attend(heads, query(normal), key(normal), value(normal), is_causal=True))
        return x + feed(second(x))

    projections = [nn.Linear(width, width, has_bias) for has_bias in (True, False, True, True)]
    layer = Call(block, nn.LayerNorm(width), nn.LayerNorm(width), *projections, _feed(width, "tanh"))
    return _language_step([layer], batch, length, width, vocabulary, True, 1e-3)


def decoder(batch, length, width, heads, layers, vocabulary):
    half = width // heads // 2
    angles = torch.outer(torch.arange(length), 10_000 ** -(torch.arange(half) / half)).tile(2)
    cos, sin = angles.cos(), angles.sin()

    def rotate(x):
        return x * cos + torch.cat((-x[..., half:], x[..., :half]), -1) * sin

    def block(x, first, second, project, merge, gate, up, down):
        x = x + merge(_attend(heads, *project(first(x)).split(width, -1), rotate, is_causal=True))
        normal = second(x)
        return x + down(functional.silu(gate(normal)) * up(normal))

    def layer():
        products = (nn.Linear(n * width, m * width, False) for n, m in ((1, 3), (1, 1), (1, 3), (1, 3), (3, 1)))
        return Call(block, nn.RMSNorm(width, 1e-6), nn.RMSNorm(width, 1e-6), *products)

    stack = [*(layer() for _ in range(layers)), nn.RMSNorm(width, 1e-6)]
    return _language_step(stack, batch, length, width, vocabulary, False, 3e-4)


def encoder(batch, length, width, heads, layers, vocabulary):
    tokens = torch.randint(vocabulary, (batch, length))
    mask = (torch.arange(length) >= torch.randint(length // 2, length + 1, (batch, 1, 1, 1))) * -1e4

    def block(x, first, second, query, key, value, merge, feed):
        x = first(x + merge(_attend(heads, query(x), key(x), value(x), attn_mask=mask)))
        return second(x + feed(x))

    def layer():
        projections = (nn.Linear(width, width) for _ in range(4))
        return Call(block, nn.LayerNorm(width), nn.LayerNorm(width), *projections, _feed(width, "none"))

    embed = Call(lambda x, word, place: word(x) + place.weight, *(nn.Embedding(n, width) for n in (vocabulary, length)))
    head = Call(lambda x: x[:, 0]), nn.Linear(width, width), nn.Tanh(), nn.Linear(width, 4)
    net = nn.Sequential(embed, nn.LayerNorm(width), *(layer() for _ in range(layers)), *head).eval()
    return lambda: net(tokens).amax(1).mean(), []


def lstm(batch, length, features, width):
    """With its gates written out, as in the example: `torch.compile` does not compile `nn.LSTM`."""

    def run(sequence, from_input, from_state, head):
        state = memory = torch.zeros(batch, width)
        for x in sequence:
            write, keep, update, read = (from_input(x) + from_state(state)).split(width, 1)
            memory = torch.sigmoid(keep + 1) * memory + torch.sigmoid(write) * torch.tanh(update)
            state = torch.sigmoid(read) * torch.tanh(memory)
        return head(state)

    net = Call(run, nn.Linear(features, 4 * width), nn.Linear(width, 4 * width, False), nn.Linear(width, 1))
    sequence = torch.randn(length, batch, features)
    wanted = sequence[-2:, :, :1].sum(0)
    return lambda: functional.mse_loss(net(sequence), wanted), [
        torch.optim.RMSprop(net.parameters(), 1e-3, foreach=True)
    ]


def wide_deep(batch, fields, vocabulary, embedding, width):
    """PyTorch has no FTRL, so Adagrad, which does less, trains the wide part."""
    wide, embed = nn.Embedding(vocabulary, 1), nn.Embedding(vocabulary, embedding)
    deep = nn.Sequential(
        nn.Linear(fields * embedding, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 1)
    )
    ids, weights = torch.randint(vocabulary, (batch, fields)), torch.rand(batch, fields, 1)
    clicks = torch.randint(2, (batch, 1)).float()

    def loss():
        embedded = embed(ids) * weights
        logits = (wide(ids) * weights).sum(1) + deep(embedded.flatten(1))
        return functional.binary_cross_entropy_with_logits(logits, clicks) + 1e-4 * embedded.square().sum()

    adam = torch.optim.Adam([*embed.parameters(), *deep.parameters()], fused=True)
    return loss, [torch.optim.Adagrad(wide.parameters(), 0.05, fused=True), adam]


# The everyday models


def digits(batch, side, width):
    hidden = [nn.Linear(side * side, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()]
    net = nn.Sequential(nn.Flatten(), *hidden, nn.Linear(width, 10))
    optimizer = torch.optim.SGD(net.parameters(), 1e-2, fused=True)
    return _classified(net, torch.rand(batch, 1, side, side), 10, batch), [optimizer]


class _Clipping:
    """Stands before the optimizer, as one."""

    def __init__(self, net):
        self.step, self.zero_grad = lambda: nn.utils.clip_grad_norm_(net.parameters(), 1.0), lambda: None


def bert(batch, length, width, heads, layers, vocabulary, lengths=None):
    def classify(tokens, words, positions, norm, head, *stack):
        tokens = tokens[:, : next(lengths)] if lengths else tokens
        x = norm(words(tokens) + positions(torch.arange(tokens.shape[1])))
        for layer in stack:
            x = layer(x, src_key_padding_mask=tokens == 0)
        return head(x[:, 0])

    stack = [nn.TransformerEncoderLayer(width, heads, 4 * width, 0.1, "gelu", batch_first=True) for _ in range(layers)]
    for layer in stack:
        layer.dropout = nn.Identity()  # BERT has none inside its feed-forward part
    norm = nn.Sequential(nn.LayerNorm(width), nn.Dropout(0.1))
    head = nn.Sequential(nn.Linear(width, width), nn.Tanh(), nn.Linear(width, 2))
    net = Call(classify, nn.Embedding(vocabulary, width), nn.Embedding(512, width), norm, head, *stack)
    tokens = torch.randint(1, vocabulary, (batch, length))
    tokens[torch.arange(length) >= torch.randint(length // 2, length + 1, (batch, 1))] = 0
    return _classified(net, tokens, 2, batch), [_Clipping(net), torch.optim.AdamW(net.parameters(), 1e-4, fused=True)]


def tagger(batch, length, width, vocabulary):
    layers = nn.Embedding(vocabulary, width), nn.LSTM(width, width, batch_first=True, bidirectional=True)
    net = Call(lambda x, words, lstm, tags: tags(lstm(words(x))[0]).flatten(0, 1), *layers, nn.Linear(2 * width, 9))
    optimizer = torch.optim.Adam(net.parameters(), fused=True)
    return _classified(net, torch.randint(vocabulary, (batch, length)), 9, batch * length), [optimizer]


def unet(batch, side, channels):
    def find_mask(x, down_top, down_middle, bottom, up_middle, up_top, grow, mask):
        top = down_top(x)
        middle = down_middle(functional.max_pool2d(top, 2))
        x = functional.interpolate(bottom(functional.max_pool2d(middle, 2)), middle.shape[2:], mode="bilinear")
        return mask(up_top(torch.cat((grow(up_middle(torch.cat((x, middle), 1))), top), 1)))

    sides = [(3, channels), *((a * channels, b * channels) for a, b in ((1, 2), (2, 4), (6, 2), (2, 1)))]
    blocks = [nn.Sequential(_normed(a, b, 3), nn.ReLU(), _normed(b, b, 3), nn.ReLU()) for a, b in sides]
    grow = nn.ConvTranspose2d(2 * channels, channels, 2, 2, bias=False)
    net, images = (
        Call(find_mask, *blocks, grow, nn.Conv2d(channels, 1, 1, bias=False)),
        torch.randn(batch, 3, side, side),
    )
    masks, optimizer = (images[:, :1] > 0).float(), torch.optim.Adam(net.parameters(), fused=True)
    return lambda: functional.binary_cross_entropy_with_logits(net(images), masks), [optimizer]


def oscillator(points, width):
    hidden = [layer for _ in range(3) for layer in (nn.Linear(width, width), nn.Tanh())]
    net = nn.Sequential(nn.Linear(1, width), nn.Tanh(), *hidden, nn.Linear(width, 1))
    x, ends = (torch.rand(points, 1) * 3).requires_grad_(), torch.tensor([[0.0], [3.0]])

    def loss():
        (slope,) = torch.autograd.grad((u := net(x)).sum(), x, create_graph=True)
        (curvature,) = torch.autograd.grad(slope.sum(), x, create_graph=True)
        return (curvature + u).square().mean() + (net(ends) - ends.sin()).square().mean()

    return loss, [torch.optim.Adam(net.parameters(), fused=True)]
