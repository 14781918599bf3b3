import pytest

from tests.conformance.recordings import Recordings

# The models whose training steps draw no random numbers, so that PyTorch's answers are exact.
REPEATABLE = ("classifier", "recurrent", "batchnorm", "tagger", "regressor", "echo", "two_methods")


@pytest.fixture(scope="session")
def recordings(request, tmp_path_factory):
    folder = request.config.getoption("recordings") or tmp_path_factory.mktemp("recordings")
    return Recordings(folder.resolve())


@pytest.fixture(params=REPEATABLE)
def case(request, recordings, backend):
    return recordings.case(request.param, backend)


def case_fixture(name):
    @pytest.fixture(name=name)
    def one_case(recordings, backend):
        return recordings.case(name, backend)

    return one_case


classifier = case_fixture("classifier")
other_base = case_fixture("other_base")
recurrent = case_fixture("recurrent")
batchnorm = case_fixture("batchnorm")
dropout = case_fixture("dropout")
tagger = case_fixture("tagger")
reader = case_fixture("reader")
regressor = case_fixture("regressor")
echo = case_fixture("echo")
two_methods = case_fixture("two_methods")


@pytest.fixture
def module(classifier):
    with classifier.load() as loaded:
        yield loaded
