"""All that Paceline knows of Stable-Baselines: SB3's and sb3-contrib's interface, and the reading of their files.

The modules here have SB3's import paths. `adapters` shows the core's objects as SB3 has them, `subclassing` calls what
is overridden, and `legacy` reads old files. The core imports none of this: it reaches the functions and members below
through `paceline.extensions`.
"""

from paceline.common.overrides import OF_ALGORITHMS, OF_POLICIES, REFUSED
from paceline.common.paths import submodule_getter

__getattr__ = submodule_getter(__name__)

FUNCTIONS = {
    "read_foreign_file": "paceline.common.legacy.files:translate",
    "define_foreign_classes": "paceline.common.adapters.arguments:define_classes",
    "adapt_env": "paceline.common.vec_env.adapter:as_batch",
    "normalization_of": "paceline.common.vec_env.normalization:normalization_of",
    "adapt_callbacks": "paceline.common.adapters.callbacks:Sb3Callbacks",
    "adapt_arguments": "paceline.common.adapters.arguments:in_our_terms",
    "adapt_custom_objects": "paceline.common.adapters.arguments:applicable",
    "adapt_algorithm": "paceline.common.adapters.arguments:adapt_algorithm",
}

_HOOKS = "paceline.common.subclassing.hooks"
WRAPPERS = {
    "Agent.__init__": f"{_HOOKS}:construct",
    "Agent._blueprint": f"{_HOOKS}:blueprint",
    "Agent._run": f"{_HOOKS}:run",
    "Agent.add_optimizer": f"{_HOOKS}:add_optimizer",
    "Agent.explain": f"{_HOOKS}:explain",
    "OffPolicyAgent.replay_buffer": f"{_HOOKS}:replay_buffer",
    "OffPolicyAgent.load_replay_buffer": f"{_HOOKS}:load_replay_buffer",
    "describe": f"{_HOOKS}:describe",
    "restore": f"{_HOOKS}:restore",
}
_OF_NETWORKS = f"{_HOOKS}:assign_to_policy", OF_POLICIES | {"action_dist", "_process_sequence"}
WATCHERS = {
    "Agent": (
        f"{_HOOKS}:assign_to_agent",
        (OF_ALGORITHMS | REFUSED | {"policy", "replay_buffer", "num_timesteps"}) - {"logger"},
    ),
    "NetworkPolicy": _OF_NETWORKS,
    "Network": _OF_NETWORKS,
}

_OF_AN_AGENT = """
    env _assign_env get_env get_vec_normalize_env _vec_normalize_env get_parameters set_parameters set_random_seed
    set_logger _logger _custom_logger dump_logs _dump_logs ep_info_buffer ep_success_buffer lr_schedule start_time
    _position _last_obs _last_episode_starts _last_original_obs _current_progress_remaining _total_timesteps
    _episode_num _n_updates _num_timesteps_at_start _stats_window_size policy_aliases _get_policy_from_name _wrap_env
    _setup_model _setup_lr_schedule _setup_learn _init_callback _update_learning_rate
    _update_current_progress_remaining _update_info_buffer _excluded_save_params _get_torch_save_params
"""
_ON_POLICY = "rollout_buffer collect_rollouts _maybe_recommend_cpu _decided _valued"
_OFF_POLICY = """
    collect_rollouts _sample_action _store_transition _on_step _convert_train_freq _create_aliases _n_calls
    use_sde use_sde_at_warmup sde_sample_freq action_noise ent_coef_tensor exploration_schedule
    n_quantiles quantile_net quantile_net_target batch_norm_stats batch_norm_stats_target
    actor_batch_norm_stats actor_batch_norm_stats_target critic_batch_norm_stats critic_batch_norm_stats_target
"""
_OF_A_REPLAY = """
    buffer_size pos full size observations next_observations actions rewards dones timeouts obs_shape action_dim
    to_torch _normalize_obs _normalize_reward _get_samples _add_step __reduce__
"""
OF_A_POLICY = """
    action_dist dist_kwargs optimizer_class optimizer_kwargs features_extractor_class features_extractor_kwargs
    normalize_images ortho_init log_std_init use_sde squash_output net_args actor_kwargs critic_kwargs reset_noise
    scale_action unscale_action is_vectorized_observation init_weights quantile_net quantile_net_target
    make_quantile_net register_forward_hook register_forward_pre_hook _build _dummy_schedule
    _get_action_dist_from_latent _get_constructor_parameters _update_features_extractor
""".split()  # noqa: SIM905
OF_A_NETWORK = """
    predict _predict set_training_mode obs_to_tensor observation_space action_space device action_dist action_log_prob
    get_action_dist_params get_std reset_noise use_sde q1_forward n_critics n_quantiles quantiles_total quantile_net
""".split()  # noqa: SIM905

MEMBERS = {
    "Agent": ("paceline.common.adapters.agent:Sb3Agent", _OF_AN_AGENT.split()),
    "OnPolicyAgent": ("paceline.common.subclassing.steps:OnPolicySteps", _ON_POLICY.split()),
    "OffPolicyAgent": ("paceline.common.subclassing.steps:OffPolicySteps", _OFF_POLICY.split()),
    "DQN": (f"{_HOOKS}:Exploring", ["predict"]),
    "NetworkPolicy": (f"{_HOOKS}:PolicyMembers", OF_A_POLICY),
    "Network": (f"{_HOOKS}:NetworkMembers", OF_A_NETWORK),
    "Replay": ("paceline.common.adapters.store_names:ReplayNames", _OF_A_REPLAY.split()),
    "Sample": ("paceline.common.adapters.store_names:SampleNames", ["__getattr__"]),
}
