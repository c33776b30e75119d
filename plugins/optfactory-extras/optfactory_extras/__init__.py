"""AdEMAMix, Adan, ADOPT, MARS and NorMuon for every optfactory backend."""
