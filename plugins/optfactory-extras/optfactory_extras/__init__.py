"""AdEMAMix, Adan and ADOPT for every optfactory backend."""
