"""Version 3 of the rules for tokens. Only runs that began with it come here, to go on as they began."""

from corpus import Corpus


class ThirdCorpus(Corpus):
    version = 3
