"""All that Paceline knows of Stable-Baselines: SB3's and sb3-contrib's interface, and the reading of their files.

The modules here have SB3's import paths. `adapters` shows the core's objects as SB3 has them, and `legacy` reads old
files. The core imports none of this: it reaches the functions and members below through `paceline.extensions`.
"""

from paceline.common.paths import submodule_getter

__getattr__ = submodule_getter(__name__)

FUNCTIONS = {
    "read_foreign_file": "paceline.common.legacy.files:translate",
    "define_foreign_classes": "paceline.common.adapters.arguments:define_classes",
    "adapt_env": "paceline.common.vec_env.adapter:as_batch",
    "normalization_of": "paceline.common.vec_env.normalization:normalization_of",
    "adapt_callbacks": "paceline.common.adapters.callbacks:Sb3Callbacks",
    "adapt_arguments": "paceline.common.adapters.arguments:in_our_terms",
    "adapt_algorithm": "paceline.common.adapters.arguments:adapt_algorithm",
}

_OF_AN_AGENT = """
    env get_env get_vec_normalize_env _vec_normalize_env get_parameters set_parameters set_random_seed
    set_logger _logger dump_logs _dump_logs ep_info_buffer ep_success_buffer lr_schedule _setup_lr_schedule
    rollout_buffer _last_obs _current_progress_remaining _total_timesteps _episode_num _n_updates start_time
    exploration_schedule collect_rollouts _setup_learn _setup_model
"""
_OF_A_REPLAY = "buffer_size pos full size observations next_observations actions rewards dones timeouts _from_sb3"

MEMBERS = {
    "Agent": ("paceline.common.adapters.agent:Sb3Agent", _OF_AN_AGENT.split()),
    "Replay": ("paceline.common.adapters.store_names:ReplayNames", _OF_A_REPLAY.split()),
    "Sample": ("paceline.common.adapters.store_names:SampleNames", ["__getattr__"]),
}
