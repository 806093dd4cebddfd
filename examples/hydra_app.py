"""python examples/hydra_app.py trainer.callbacks.0.action=stop"""

import hydra
from quick_start import PriceModel


@hydra.main(config_path=".", config_name="hydra_app", version_base=None)
def main(config):
    hydra.utils.instantiate(config.trainer, _convert_="all").fit(PriceModel())


if __name__ == "__main__":
    main()
