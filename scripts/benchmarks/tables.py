"""The figures as Markdown and as a chart."""

WORKLOADS = {"gpt2": "GPT-2 small", "tenth": "A tenth", "small": "20,000 tensors", "large": "10 GB"}


def _to_best_peer(figures, kind):
    left_out = (f"{kind}: resumer", f"{kind}: raw")
    others = (value for name, value in figures.items() if name.startswith(kind) and name not in left_out)
    return figures[f"{kind}: resumer"] / min(others)


def _to_raw(figures, kind):
    return figures[f"{kind}: resumer"] / max(figures[f"{kind}: raw"], figures.get("copy: raw", 0))


# Each row: what is measured, how, the most that it may be (for all workloads, or for some), and its format.
_STORAGE = [
    (
        "Training blocked by a periodic save, ms",
        lambda f: 1000 * f["blocked: resumer"],
        {"large": 20},
        "{:.0f}",
    ),
    ("Training time lost to it, to the best peer's", lambda f: _to_best_peer(f, "lost"), 0.5, "{:.2f}"),
    ("Stop to commit, to the fastest peer", lambda f: _to_best_peer(f, "write"), 0.8, "{:.2f}"),
    (
        "Stop to commit, to the slower of the raw copy and write",
        lambda f: _to_raw(f, "write"),
        1.25,
        "{:.2f}",
    ),
    ("Cold restore, to `torch.load`", lambda f: f["read: resumer"] / f["read: torch.load"], 0.6, "{:.2f}"),
    ("Cold restore, to the slower of the raw copy and read", lambda f: _to_raw(f, "read"), 1.25, "{:.2f}"),
    ("Bytes stored, to one copy", lambda f: f["stored"] / f["bytes"], 1.01, "{:.4f}"),
    (
        "Memory for a background save, to the rank's share",
        lambda f: f["memory: background"] / f["share"],
        1,
        "{:.2f}",
    ),
    ("Memory for a blocking save, MB", lambda f: f["memory: write: resumer"] / 1e6, 256, "{:.0f}"),
    ("Memory for a restore, MB", lambda f: f["memory: read: resumer"] / 1e6, 256, "{:.0f}"),
]


def _judged(value, most, form):
    return (
        f"**{form.format(value)}** (missed)"
        if most and float(form.format(value)) > most
        else form.format(value)
    )


def _table(header, rows):
    return "\n".join(
        "| " + " | ".join(map(str, row)) + " |" for row in [header, ["---"] * len(header), *rows]
    )


def _storage_row(loads, title, how, most, form):
    each = isinstance(most, dict)
    shown = "; ".join(str(most.get(name, "")) for name in loads) if each else most or ""
    return [
        title,
        shown,
        *(_judged(how(f), most.get(name) if each else most, form) for name, f in loads.items()),
    ]


def render(results):
    tables, loads = [], {name: results[name] for name in WORKLOADS if name in results}
    if loads:
        titles = [WORKLOADS[name] for name in loads]
        tables.append(
            _table(["Measure", "At most", *titles], [_storage_row(loads, *row) for row in _STORAGE])
        )
        names = sorted(
            name
            for name in next(iter(loads.values()))
            if name.startswith(("write", "read", "blocked", "lost"))
        )
        tables.append(
            _table(
                ["Seconds", *titles], [[name, *(f"{f[name]:.3f}" for f in loads.values())] for name in names]
            )
        )
    rows = [
        [
            f"{title} ({f['seconds'] * 1000:.0f} ms a step; quartiles {f['low']:.3f} to "
            f"{f['high']:.3f} of {f['pairs']} pairs)",
            most,
            _judged(f["ratio"], most, "{:.3f}"),
        ]
        for name, title, most in (
            ("step", "Step time, to plain DDP", 1.01),
            ("ported", "A step with `port: true`, to plain Python", 1.01),
            ("elastic", "With logical ranks, to DDP with the same accumulation", 1.10),
            ("ordered", "With `reduction: ordered`, to plain DDP", 1.05),
        )
        if (f := results.get(name))
    ]
    if f := results.get("ported"):
        title = f"The look, to a set-up and two steps of {f['two steps']:.1f} s"
        rows.append([title, 1, _judged(f["look"] / f["two steps"], 1, "{:.2f}")])
    if f := results.get("passes"):
        title = f"A resume at the end of a pass, to the {f['early']:.1f} s of one at its start"
        rows.append([title, 1.2, _judged(f["late"] / f["early"], 1.2, "{:.2f}")])
        for batch, throughput in f["throughput"].items():
            title = f"An epoch of a loader-bound job with a batch every {batch}, to plain Python"
            rows.append([title, 1.02, _judged(1 / throughput, 1.02, "{:.3f}")])
        rows.append(["Seconds that a shuffled list adds to a save", 1, _judged(f["shuffled"], 1, "{:.2f}")])
    if f := results.get("interruptions"):
        for peer, name, most in (("epoch", "a checkpoint each epoch", 0.2), ("tuned", "hand tuning", 0.5)):
            title = f"Time lost to 25 interruptions, to the {f[peer]:.0f} s with {name}"
            rows.append([title, most, _judged(f["resumer"] / f[peer], most, "{:.2f}")])
    if f := results.get("traffic"):
        for name in f["64"]:
            counts = ", ".join(f"{of_size[name]:.0f}" for of_size in f.values())
            rows.append(
                [f"For each of {', '.join(f)} ranks, {name}", 32 if name == "sockets" else "", counts]
            )
    if f := results.get("changes"):
        rows.append(
            ["Milliseconds to find the changes, per save", 50, _judged(f["finding"] * 1000, 50, "{:.0f}")]
        )
        title = f"Watching for divergence, percent of a step of {f['step'] * 1000:.0f} ms"
        rows.append([title, 0.5, _judged(100 * f["watching"] / f["step"], 0.5, "{:.2f}")])
        title = "The log of fingerprints, percent of that step"
        rows.append([title, 0.5, _judged(100 * f["fingerprints"] / f["step"], 0.5, "{:.2f}")])
        for count, times in f["buffers"].items():
            for ours, peer in (("save", "pickle.dump"), ("restore", "pickle.load")):
                title = f"A deque of {int(count):,} transitions: {ours}, to the {times[peer]:.2f} s of {peer}"
                rows.append([title, 3, _judged(times[ours] / times[peer], 3, "{:.1f}")])
    if f := results.get("recovery"):
        for kind, title in (
            (
                "lost",
                f"Time lost to 10 kills in a job of {f['seconds']} s, to the peer's {f['lost: peer']:.0f} s",
            ),
            ("restart", f"Kill of a rank to the next step, to torchrun's {f['restart: peer']:.1f} s"),
        ):
            rows.append([title, 0.2, _judged(f[f"{kind}: resumer"] / f[f"{kind}: peer"], 0.2, "{:.2f}")])
        rows.append(
            [
                "Training time taken by the memory tier at `auto`, percent",
                2,
                _judged(100 * f["share"], 2, "{:.1f}"),
            ]
        )
    if f := results.get("restarts"):
        title = f"Kill to next step with Lightning imported first, to a cold restart's {f['cold']:.1f} s"
        rows.append([title, 0.3, _judged(f["warm"] / f["cold"], 0.3, "{:.2f}")])
        title = (
            f"First step of a compiled model on a new node, to the first attempt's {f['first compile']:.1f} s"
        )
        rows.append([title, 0.4, _judged(f["second compile"] / f["first compile"], 0.4, "{:.2f}")])
    for size, f in results.get("mirror", {}).items():
        for what in ("upload", "pull"):
            title = f"Mirror, {int(size) / 1e9:g} GB: {what}, to obstore's {f[f'{what}: peer']:.1f} s"
            rows.append([title, 1.11, _judged(f[f"{what}: our"] / f[f"{what}: peer"], 1.11, "{:.2f}")])
            rows.append(["Its memory, MB", 512, _judged(f[f"memory of {what}: our"] / 1e6, 512, "{:.0f}")])
    for kind, f in results.get("files", {}).items():
        title = f"Reading 100,000 data files {kind}, to plain Python's {f['plain']:.1f} s"
        rows.append([title, 1.02, _judged(f["ratio"], 1.02, "{:.3f}")])
    if f := results.get("epochs"):
        title = f"The start of an epoch, ms more than plain Python's {f['plain'] * 1e3:.1f}"
        rows.append([title, 2, _judged((f["ours"] - f["plain"]) * 1e3, 2, "{:.1f}")])
    if f := results.get("vote"):
        rows.append(
            [
                f"A vote among 64 processes, to the ring's {f['ring'] * 1000:.0f} ms",
                "",
                f"{f['rounds'] / f['ring']:.2f}",
            ]
        )
    if f := results.get("commands"):
        title = f"Start to first step, to torchrun's {f['start: torchrun']:.1f} s"
        rows.append([title, 0.7, _judged(f["start: resumer"] / f["start: torchrun"], 0.7, "{:.2f}")])
        limits = {name: 1 if "runs" in name else 0.3 for name in f if not name.startswith("start")}
        rows += [
            [f"Seconds for {name}", most, _judged(f[name], most, "{:.2f}")] for name, most in limits.items()
        ]
    if rows:
        tables.append(_table(["Measure", "At most", "Measured"], rows))
    if f := results.get("recovery"):
        rows = []
        for name, title in (("resumer", "resumer"), ("peer", "torchrun and `async_save`")):
            lost, redone, saving = (f[f"{kind}: {name}"] for kind in ("lost", "redone", "saving"))
            rows.append([title, *(f"{each:.0f}" for each in (redone, saving, lost - redone - saving))])
        tables.append(_table(["Seconds lost to 10 kills", "Redone", "Saving", "Restarting"], rows))
    if f := results.get("scale"):
        rows = [
            [name, *(f"{each[name] * 1000:.1f}" for each in f.values())] for name in next(iter(f.values()))
        ]
        tables.append(_table(["Milliseconds", *(f"{int(ranks):,} ranks" for ranks in f)], rows))
    return "\n\n".join(tables)


def chart(figures):
    groups = {
        "blocked": "Training blocked by a periodic save",
        "lost": "Training time lost to it",
        "write": "Stop to commit",
        "read": "Cold restore",
    }
    longest = max(value for name, value in figures.items() if name.partition(":")[0] in groups)
    shapes, y = [], 8
    for kind, title in groups.items():
        shapes.append(f'<text x="12" y="{(y := y + 24) - 6}" font-weight="bold">{title}</text>')
        for seconds, name in sorted(
            (value, name.partition(": ")[2]) for name, value in figures.items() if name.startswith(kind)
        ):
            width, colour = 480 * seconds / longest, "#1f9d6b" if name == "resumer" else "#9aa5b4"
            shapes.append(f'<text x="134" y="{y + 12}" text-anchor="end">{name}</text>')
            shapes.append(f'<rect x="142" y="{y}" width="{width:.1f}" height="15" fill="{colour}"/>')
            shapes.append(f'<text x="{148 + width:.1f}" y="{y + 12}">{seconds:.2f} s</text>')
            y += 19
    size = f'width="690" height="{y + 10}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13" fill="#1c2430">'
    return "\n".join([head, f'<rect {size} fill="#fff"/>', *shapes, "</svg>\n"])
