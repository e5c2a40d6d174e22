import pickle

from paceline.pools import pickling


def test_a_function_that_travels_by_value_keeps_its_file():
    step = 3
    arrived = pickle.loads(pickling.dumps(lambda x: x + step))
    assert (arrived(1), arrived.__code__.co_filename) == (4, __file__)
