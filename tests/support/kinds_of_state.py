"""State that a loop may change. Each case is a set-up, and a line of the loop that trains by that state."""

from tests.support.plain_loop import STEP

HIDING_PLACES = {
    "count": ("count = 0", "count += 1; " + STEP.format("count")),
    "model.module.temperature": (
        "model.module.temperature = 1.0",
        "model.module.temperature *= 0.9; " + STEP.format("model.module.temperature"),
    ),
    "model.heat": ("", "model.heat = getattr(model, 'heat', 1) / 2; " + STEP.format("model.heat")),
    "model.module[2].p": ("", "model.module[2].p += 0.05; " + STEP.format(1)),
    "history": (
        "k = 'losses'; history = {'losses': [1]}",
        f"history['losses'].append({STEP.format('len(history[k])')})",
    ),
    "Meter.total": ("class Meter:\n    total = 0", "Meter.total += 1; " + STEP.format("Meter.total")),
    "noise": ("noise = np.random.default_rng(1)", STEP.format("noise.random()")),
    "scale.calls": (
        "def make():\n    calls = []\n    return lambda: calls.append(0) or len(calls)\nscale = make()",
        STEP.format("scale()"),
    ),
    "scheduler": (
        "scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 3)",
        STEP.format(1) + "; scheduler.step()",
    ),
    "average": (
        "average = copy.deepcopy(model.module).eval()",
        "average[0].bias.data.lerp_(model.module[0].bias.data, 0.5); " + STEP.format("average(x).detach()"),
    ),
    "private": (
        "class Decay:\n    __slots__ = ('_rate',)\ndecay = Decay(); decay._rate = 1.0",
        "decay._rate *= 0.9; " + STEP.format("decay._rate"),
    ),
    "alias": ("a = [1.0]; b = {'same': a}", "a.append(a[-1] * 0.9); " + STEP.format("b['same'][-1]")),
    "view": (
        "flat = torch.ones(8); part = None",
        "flat *= 0.9; part = flat[:1] if part is None else part; " + STEP.format("part"),
    ),
    "named tuples": (
        "Row = collections.namedtuple('Row', 'x y'); rows = collections.deque(maxlen=40)",
        "rows.extend(Row(a.numpy(), b.item()) for a, b in zip(x, y)); "
        + STEP.format("random.choice(rows).y"),
    ),
    "an object of the loop's": (
        "import logging, threading\nclass Sum:\n    def __init__(self): self.n, self.log, self.lock = 0, "
        "logging.getLogger('sum'), threading.Lock()\ntotal = None",
        "total = total or Sum(); total.log.debug(total.lock.locked()); total.n += 1; "
        + STEP.format("total.n"),
    ),
    "gradients": (
        "",
        STEP.format("(1 if (g := model.module[0].bias.grad) is None else 1 + g.norm().item())"),
    ),
    "a file in memory": (
        "import io; kept = io.BytesIO(b'1')",
        STEP.format("kept.getvalue()[0]") + "; kept = io.BytesIO(bytes([run.step + 1]))",
    ),
    "a table": (
        "import pandas; table = pandas.DataFrame({'loss': [1.0], 'phase': ['start']})",
        f"row = {{'loss': {STEP.format('float(table.loss.mean())')}, 'phase': 'train'}}; "
        "table = pandas.concat([table, pandas.DataFrame([row])], ignore_index=True)",
    ),
    "a new mapped file": (
        "scores = np.memmap('scores', 'f4', 'w+', shape=2)",
        "scores += 1; " + STEP.format("float(scores[0])"),
    ),
    "a thread's own": (
        "import threading, contextvars; own = threading.local(); own.n = 0\n"
        "rate = contextvars.ContextVar('rate', default=1)",
        "own.n += 1; rate.set(rate.get() * 0.9); " + STEP.format("own.n * rate.get()"),
    ),
    "a weak dict": (
        "import weakref; ages = weakref.WeakKeyDictionary(); seen = weakref.WeakSet(); later = None",
        "later = weakref.WeakValueDictionary() if later is None else later; later[run.step] = model; "
        "seen.add(layer := model.module[run.step % 3]); ages[layer] = ages.get(layer, 0) + 1; "
        + STEP.format("(ages[layer] + len(seen) + len(later))"),
    ),
    "a cached function": (
        "import functools\n@functools.lru_cache(2)\ndef mask(n, *, of): return torch.rand(of)\n"
        "class Noise:\n    @functools.cache\n    def at(self, n): return random.random()\nnoise = Noise()",
        STEP.format("mask(run.step // 2 % 3, of=1) * noise.at(run.step % 3)"),
    ),
    "a shared number": (
        "import multiprocessing; shared = multiprocessing.Value('i', 0)",
        "shared.value += 1; " + STEP.format("shared.value"),
    ),
    "a progress bar": ("import tqdm; bar = tqdm.tqdm()", "bar.update(); " + STEP.format("bar.n")),
    "the environment": (
        "os.environ['EARLY'] = '1'",
        "os.environ['N'] = os.getenv('N', '') + '1'; run.step == 3 and os.environ.pop('EARLY'); "
        + STEP.format("(len(os.environ['N']) + ('EARLY' in os.environ))"),
    ),
    "an attribute given to a module": (
        "import builtins, math; builtins.K = 1",
        "builtins.K += 1; math.heat = getattr(math, 'heat', 1) / 2; " + STEP.format("K * math.heat"),
    ),
    "a set's order": (
        "pool = set(range(500)); names = None",
        "pool -= set(random.sample(list(pool), len(pool) // 2)); pool.add(run.step * 70); "
        "names = names or set(); names.add((-run.step, 0)); names.discard((2 - run.step, 0) * (run.step % 3)); "
        + STEP.format("(list(pool)[0] + next(iter(names))[0]) / 100"),
    ),
    "a sparse tensor": (
        "links = torch.eye(4).to_sparse()",
        "links.mul_(0.9); " + STEP.format("links.to_dense()[0, 0]"),
    ),
    "a mask": (
        "scores = np.ma.array(np.arange(1.0, 20), mask=False)",
        "scores[run.step] = np.ma.masked; scores[-1] += 1; " + STEP.format("float(scores.mean())"),
    ),
    "a layout": (
        "square, flat = torch.rand(2, 2), np.ones(6); conv = nn.Conv2d(2, 2, 2)",
        "square.t_(); flat.shape = (3, 2); run.step == 1 and conv.to(memory_format=torch.channels_last); "
        "conv.weight.data.add_(0.1); "
        + STEP.format(
            "(square[0, 1] + square.stride(0) + conv.weight.stride(1) + conv.weight[0, 1, 0, 0].item())"
        ),
    ),
    "a factory that counts": (
        "ids = collections.defaultdict(itertools.count().__next__)",
        STEP.format("ids[run.step]"),
    ),
    "a hook on all modules": (
        "def halve(module, inputs, output): return output / 2",
        "run.step == 1 and nn.modules.module.register_module_forward_hook(halve); " + STEP.format(1),
    ),
    "a name with two underscores": ("__count = 0", "__count += 1; " + STEP.format("__count")),
    "a library's object": (
        "scaler = torch.amp.GradScaler('cpu', growth_interval=2)",
        "scaler.scale(model(x).sum()).backward(); scaler.step(optimizer); scaler.update(); disturb(run)",
    ),
}
"""State that comes back, though nothing names it."""

UNSEEN = {
    "ticks": ("ticks = (n for n in itertools.count(1))", STEP.format("next(ticks)")),
    "rows": ("import csv; rows = csv.reader(map(str, range(99)))", STEP.format("int(next(rows)[0])")),
    "digest": ("digest = hashlib.sha256()", "digest.update(b'1'); " + STEP.format("digest.digest()[0]")),
    "table": (
        "import sqlite3; table = sqlite3.connect(':memory:'); table.execute('create table t (n)')",
        STEP.format("table.execute('insert into t values (1)').lastrowid"),
    ),
    "labels": (
        "import sqlite3; labels = sqlite3.connect('db'); labels.execute('create table if not exists t (n)')",
        "labels.execute('insert into t values (1)'); "
        + STEP.format("len(list(labels.execute('select * from t')))"),
    ),
    "words": (
        "import tokenizers; words = tokenizers.Tokenizer(tokenizers.models.WordLevel({'?': 0}, '?'))",
        "words.add_tokens([str(run.step)]); " + STEP.format("words.get_vocab_size()"),
    ),
    "warm": (
        "import threading; warm = threading.Event()",
        "run.step == 2 and warm.set(); " + STEP.format("(1 + (run.step > 8 and warm.is_set()))"),
    ),
    "counts": ("import ctypes; counts = (ctypes.c_int * 2)()", "counts[0] += 1; " + STEP.format("counts[0]")),
    "visits": (
        "os.path.exists('f') or np.zeros(1, 'f4').tofile('f'); visits = np.memmap('f', 'f4', 'r+')",
        "visits += 1; " + STEP.format("float(visits[0])"),
    ),
    "records": (
        "records = np.zeros(1, [('score', 'f4'), ('seen', 'O')])",
        "records['score'] += 1; " + STEP.format("float(records['score'][0])"),
    ),
    "canvas": (
        "from PIL import Image; canvas = Image.new('L', (9, 9))",
        "canvas.putpixel((0, 0), canvas.getpixel((0, 0)) + 1); " + STEP.format("canvas.getpixel((0, 0))"),
    ),
    "ahead": (
        "import queue, threading\nahead = queue.Queue(2)\n"
        "threading.Thread(target=lambda: [ahead.put(n) for n in range(1, 99)], daemon=True).start()",
        STEP.format("ahead.get()"),
    ),
}
"""State that no checkpoint can hold, by the name that a warning gives it."""

HOLDERS = {"variable": "pair", "list": "held[0]", "dict": "table['key']", "attribute": "model.pair"}


def in_a_new_tuple(holder):
    """Return a case in which each step makes a new tuple of a number and an object that cannot be stored."""
    set_up = f"""
        Pair = collections.namedtuple("Pair", "ones count")
        def ones(): return (1 for _ in itertools.count())
        held, table = [None], {{}}
        {holder} = Pair(ones(), 0)
    """
    line = f"next({holder}.ones); {holder} = Pair(ones(), {holder}.count + 1); "
    return set_up, line + STEP.format(f"{holder}.count")
