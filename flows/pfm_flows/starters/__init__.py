"""Recipes to start from."""

from pathlib import Path

from pfm_core.errors import Mistake, suggest

STARTERS = {file.stem: file for file in sorted(Path(__file__).parent.glob("*.yaml"))}


def write_starter(starter: str, folder: Path) -> Path:
    if starter not in STARTERS:
        raise Mistake(f"There is no starter '{starter}'. {suggest(starter, STARTERS)}")
    recipe, data = folder / "recipe.yaml", folder / "demo-data"
    if recipe.exists():
        raise Mistake(f"{recipe} already exists. Move it, or name another folder: `pfm init {starter} FOLDER`.")
    folder.mkdir(parents=True, exist_ok=True)
    if data.name in STARTERS[starter].read_text("utf-8"):
        from pfm_flows.starters.demo_data import write_demo_data

        write_demo_data(data)
    recipe.write_bytes(STARTERS[starter].read_bytes())
    return recipe
