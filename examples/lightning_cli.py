"""python examples/lightning_cli.py fit --config examples/lightning_cli.yaml"""

from lightning.pytorch.cli import LightningCLI
from quick_start import PriceModel

if __name__ == "__main__":
    LightningCLI(PriceModel)
