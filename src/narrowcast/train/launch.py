"""The one way from a request to a contract: look at the device and the data, then resolve."""

from narrowcast.backends.device import find_device
from narrowcast.contract.contract import Contract
from narrowcast.contract.layers import merge
from narrowcast.contract.request import Request
from narrowcast.contract.resolve import resolve
from narrowcast.contract.settings import Inputs
from narrowcast.data.corpus import Corpus, open_corpus


def prepare(request: Request) -> tuple[Contract, Corpus]:
    device = find_device(str(request.asked("device", "auto")))
    corpus = open_corpus(merge(request, device).group(Inputs))
    return resolve(request, device, corpus.content), corpus
