"""A character-level transformer, trained on the help texts that ship with Python."""

import argparse
from pydoc_data.topics import topics

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset, DistributedSampler

import resumer

CONTEXT = 32
SYMBOLS = 128


class Windows(Dataset):
    """Each sample starts a little after its nominal place, so the loader's workers draw random numbers."""

    def __init__(self, length: int) -> None:
        text = "".join(topics[name] for name in sorted(topics)).encode("ascii", "ignore")
        self.codes = torch.tensor(list(text[:length]))

    def __len__(self) -> int:
        return len(self.codes) // CONTEXT - 2

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        start = index * CONTEXT + int(torch.randint(CONTEXT, ()))
        window = self.codes[start : start + CONTEXT + 1]
        return window[:-1], window[1:]


class CharGPT(nn.Module):
    def __init__(self, width: int = 64, depth: int = 2) -> None:
        super().__init__()
        self.symbols, self.places = nn.Embedding(SYMBOLS, width), nn.Embedding(CONTEXT, width)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 4, 4 * width, dropout=0.05, batch_first=True, norm_first=True)
            for _ in range(depth)
        )
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, SYMBOLS))

    def forward(self, codes: torch.Tensor) -> torch.Tensor:
        hidden = self.symbols(codes) + self.places.weight[: codes.shape[1]]
        mask = nn.Transformer.generate_square_subsequent_mask(codes.shape[1], device=codes.device)
        for block in self.blocks:
            hidden = block(hidden, mask, is_causal=True)
        return self.head(hidden)

    @torch.no_grad()
    def write(self, prompt: str, length: int) -> str:
        codes = torch.tensor([list(prompt.encode())], device=self.places.weight.device)
        for _ in range(length):
            odds = (self(codes[:, -CONTEXT:])[:, -1] / 0.5).softmax(-1)
            codes = torch.cat([codes, odds.multinomial(1)], dim=1)
        return bytes(codes[0].tolist()).decode()


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--characters", type=int, default=200_000)
    args = parser.parse_args()

    run = resumer.start(seed=0, deterministic=True)
    data = Windows(args.characters)
    loader = DataLoader(data, sampler=DistributedSampler(data), batch_size=12, num_workers=1)
    network = CharGPT().to(run.device)
    model = DistributedDataParallel(network)
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=args.epochs * len(loader))

    for epoch in run.epochs(args.epochs):
        for x, y in run.batches(loader):
            loss = nn.functional.cross_entropy(model(x.to(run.device)).transpose(1, 2), y.to(run.device))
            optimizer.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            scheduler.step()
            run.log(loss=loss, lr=scheduler.get_last_lr()[0])
        if run.rank == 0:
            print(f"epoch {epoch}: loss {loss.item():.3f}")

    if run.rank == 0:
        print(network.eval().write("The ", 160))


if __name__ == "__main__":
    main()
