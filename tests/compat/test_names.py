import pytest


@pytest.mark.parametrize(
    "check",
    [
        "every_listed_name_exists",
        "each_class_is_one_object",
        "what_is_out_of_scope_imports_and_is_refused_by_name",
        "host_optimizers_train_like_torchs",
        "clones_leave_the_bucket_behind_and_keep_ties",
        "a_leaf_module_is_gathered_as_one",
        "only_saved_weights_gain_a_status",
        "messages_come_from_the_ranks_that_are_asked",
    ],
)
def test_names(clients, check):
    clients(f"names.{check}")
