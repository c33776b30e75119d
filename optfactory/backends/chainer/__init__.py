"""The Chainer backend."""

from optfactory.backends.chainer.compat import import_chainer

import_chainer()
