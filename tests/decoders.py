"""Small transformers with random weights and symbolic sizes, written as exporters write them."""

import numpy as np

from tests.helpers import noise, parse

WIDTH, HEADS, SHARED, SIZE, WORDS, POSITIONS = 64, 4, 2, 16, 50, 400

_ENCODER = """g (int64[N,L] ids, int64[N,L] mask) => (float[N,L,64] y) {
    n = Shape<start=1>(ids)  places = Slice(positions, zero, n, zero)  e = Gather(words, ids)  x = Add(e, places)
    q = MatMul(x, wq)  k = MatMul(x, wk)  v = MatMul(x, wv)
    qh = Reshape(q, heads)  kh = Reshape(k, heads)  vh = Reshape(v, heads)
    qt = Transpose<perm=[0,2,1,3]>(qh)  kt = Transpose<perm=[0,2,3,1]>(kh)  vt = Transpose<perm=[0,2,1,3]>(vh)
    seen = Cast<to=9>(mask)  wide = Unsqueeze(seen, one_two)  hidden = Where(wide, nothing, low)
    s = MatMul(qt, kt)  scaled = Mul(s, quarter)  masked = Add(scaled, hidden)  p = Softmax(masked)
    o = MatMul(p, vt)  ot = Transpose<perm=[0,2,1,3]>(o)  joined = Reshape(ot, merged)
    up = MatMul(joined, wu)  biased = Add(up, bias)  g = Tanh(biased)  down = MatMul(g, wd)  r = Add(down, x)
    y = LayerNormalization(r, gain) }"""

_DECODER = """g (int64[N,S] ids, int64[N,T] mask, float[N,2,P,16] past_k, float[N,2,P,16] past_v)
    => (float[N,S,50] y, float[N,2,T,16] present_k, float[N,2,T,16] present_v) {
    held = Shape(past_k)  p0 = Gather(held, two)  given = Shape(ids)  s0 = Gather(given, first)  t0 = Add(p0, s0)
    at = Range(p0, t0, first)  all = Range(none, t0, first)  column = Unsqueeze(at, one)
    e = Gather(words, ids)  places = Gather(positions, at)  turned = Sin(places)  x = Add(e, turned)
    q = MatMul(x, wq)  k = MatMul(x, sk)  v = MatMul(x, sv)
    qh = Reshape(q, heads)  kh = Reshape(k, heads)  vh = Reshape(v, heads)
    qt = Transpose<perm=[0,2,1,3]>(qh)  kt = Transpose<perm=[0,2,1,3]>(kh)  vt = Transpose<perm=[0,2,1,3]>(vh)
    present_k = Concat<axis=2>(past_k, kt)  present_v = Concat<axis=-2>(past_v, vt)
    ku = Unsqueeze(present_k, twos)  ke = Expand(ku, each)  ks = Reshape(ke, all_heads)
    vu = Unsqueeze(present_v, twos)  ve = Expand(vu, each)  vs = Reshape(ve, all_heads)
    keys = Transpose<perm=[0,1,3,2]>(ks)  small = Mul(keys, quarter)
    real = Cast<to=9>(mask)  wide = Unsqueeze(real, one_two)  earlier = LessOrEqual(all, column)
    seen = And(wide, earlier)  hidden = Where(seen, nothing, low)
    s = MatMul(qt, small)  masked = Add(s, hidden)  p = Softmax(masked)
    o = MatMul(p, vs)  ot = Transpose<perm=[0,2,1,3]>(o)  joined = Reshape(ot, merged)  y = MatMul(joined, head) }"""


def _written(text, seed, zeros):
    shapes = {"wq": (64, 64), "wk": (64, 64), "wv": (64, 64), "sk": (64, 32), "sv": (64, 32), "head": (64, WORDS)}
    shapes |= {"wu": (64, 352), "wd": (352, 64)}
    weights = {name: noise(*shape, seed=seed + at, zeros=zeros) / 8 for at, (name, shape) in enumerate(shapes.items())}
    weights |= {"words": noise(WORDS, WIDTH, seed=seed), "positions": noise(POSITIONS, WIDTH, seed=seed)}
    weights |= {"bias": noise(352), "gain": noise(64), "nothing": np.float32(0), "low": np.float32(-1e4)}
    weights |= {"quarter": np.float32(0.25), "zero": [0], "one": [1], "twos": [2], "one_two": [1, 2]}
    weights |= {"none": 0, "first": 1, "two": 2, "each": [1, 1, 2, 1, 1], "all_heads": [0, 4, -1, 16]}
    weights |= {"heads": [0, 0, -1, 16], "merged": [0, 0, 64]}
    used = set(text.replace("(", " ").replace(")", " ").replace(",", " ").split())
    return parse(text, **{name: weight for name, weight in weights.items() if name in used})


def encoder(seed=0, zeros=0.0):
    return _written(_ENCODER, seed, zeros)


def decoder(seed=0):
    return _written(_DECODER, seed, 0)


def tokens(batch, length, past=0):
    """The last row has padding in it."""
    mask = np.ones((batch, past + length), np.int64)
    mask[-1:, 1::5] = 0
    return {"ids": np.random.default_rng([batch, length, past]).integers(WORDS, size=(batch, length)), "mask": mask}


def no_past(batch):
    return dict.fromkeys(("past_k", "past_v"), np.zeros((batch, SHARED, 0, SIZE), np.float32))
