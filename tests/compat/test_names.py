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


@pytest.mark.parametrize(
    "check",
    [
        "attributes.settings_have_getters",
        "attributes.groups_follow_the_mesh",
        "attributes.reducing_by_hand_gives_the_same_weights",
        "attributes.the_engines_timers_count",
        "attributes.the_optimizer_has_its_class_and_its_scaler",
        "attributes.a_stage_3_parameter_has_methods",
        "helpers.a_config_is_parsed_without_an_engine",
        "helpers.flags_describe_a_schedule",
        "helpers.leaf_marks_are_set_listed_and_cleared",
        "helpers.models_are_built_on_a_device",
        "helpers.named_timers_add_up_their_intervals",
        "helpers.comm_takes_deepspeeds_arguments",
        "helpers.the_accelerator_has_its_older_names",
        "helpers.clipping_and_autocast_follow_the_engine",
    ],
)
def test_rarer_names(clients, check):
    clients(check)


@pytest.mark.parametrize(
    "check",
    [
        "attributes.the_module_state_goes_out_and_back",
        "attributes.the_scripts_metrics_reach_the_monitors",
        "helpers.small_functions_do_their_jobs",
        "helpers.a_script_profiles_by_hand",
    ],
)
def test_names_that_write_files(clients, check, tmp_path):
    clients(check, tmp_path)
