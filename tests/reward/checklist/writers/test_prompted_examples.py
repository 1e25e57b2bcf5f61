from reward.checklist.checklist import Checklist, Criterion
from reward.checklist.prompts import WRITE_CHECKLIST
from reward.checklist.writers.prompted import SUBJECTS_BY_EXAMPLE, remove_example_criteria


def test_the_listed_examples_are_those_of_the_prompt():
    for criterion in SUBJECTS_BY_EXAMPLE:
        assert criterion in WRITE_CHECKLIST.source


def test_a_copied_example_stays_only_if_the_profile_supports_it():
    statements = [*SUBJECTS_BY_EXAMPLE, "The response is vegan."]
    criteria = tuple(Criterion(criterion=statement) for statement in statements)

    checklist = remove_example_criteria(Checklist(criteria, "Vegan, and likes a cheerful tone."))

    assert checklist.criteria == criteria[1:]
    assert checklist.cuts == ("copied criteria",)
