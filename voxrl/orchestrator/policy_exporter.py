"""The policy directories of a run: policy/, best-policy/, last-policy/ and checkpoint-base/."""

from dataclasses import dataclass

from policy.checkpoint_files import BASE_DIGEST_PATH, BASE_DIRECTORY
from policy.config import LoraSettings
from policy.source import PolicySource
from policy.weights import NumpyStateDict
from voxrl.utils.heap import release_free_memory
from voxrl.utils.storage import Storage


@dataclass(frozen=True)
class PolicyExporter:
    """Saves `initial_policy` with trained weights in subdirectories of a run.

    Weights are the learners' trainable parameters. An empty state dict is the initial policy.
    """

    storage: Storage
    initial_policy: PolicySource
    lora: LoraSettings | None

    def export_policy(self, weights: NumpyStateDict, *directories: str) -> None:
        """Save `weights` as a policy in each of `directories`."""
        policy = self.initial_policy.with_weights(weights, self.lora)
        for directory in directories:
            policy.save(self.storage.get_uri(directory))

    def export_checkpoint_base(self, digest: str) -> None:
        """Save the initial policy, with which a checkpoint can be loaded as a policy."""
        self.storage.remove(BASE_DIGEST_PATH)
        self.initial_policy.save(self.storage.get_uri(BASE_DIRECTORY))
        self.storage.write(BASE_DIGEST_PATH, digest.encode())

    def export_pretrained(self, directory: str) -> None:
        """Add the files with which the model's own library loads the policy in `directory`."""
        policy = self.initial_policy.with_weights(self.read_weights(directory), self.lora)
        release_free_memory()
        policy.save_pretrained(self.storage.get_uri(directory))
        release_free_memory()  # a plugin's model was built

    def has_export(self, directory: str) -> bool:
        """Return whether `directory` holds a complete policy."""
        return self.initial_policy.is_saved_in(self.storage.get_uri(directory))

    def read_weights(self, directory: str) -> NumpyStateDict:
        """Return the weights of the policy in `directory`, as lazy arrays."""
        return self.initial_policy.read_trained_weights(self.storage.get_uri(directory))

    def copy_export(self, source_directory: str, target_directory: str) -> None:
        """Copy a policy directory, with its JSON header last, since that marks it as complete."""
        for path in sorted(
            self.storage.list_entries(source_directory), key=lambda p: p.endswith(".json")
        ):
            if path.endswith((".json", ".py", ".safetensors")):
                target_path = target_directory + path.removeprefix(source_directory)
                self.storage.copy(path, target_path)

    def compute_digest(self, weights: NumpyStateDict) -> str:
        """Return the digest of the policy that `weights` give."""
        return self.initial_policy.with_weights(weights, self.lora).compute_digest()
