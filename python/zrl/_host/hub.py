"""`output.push_to_hub`: the check before the first step, and the upload. The Hub's client is optional."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from .._errors import Error, InputError
from .published import published_files
from .services import describe

# A loader would take these files in place of the uploaded model's, or apply them on top.
FILES_OF_A_MODEL = re.compile(
    r"[^/]*\.safetensors(\.index\.json)?"
    r"|(pytorch_model|tf_model|flax_model)[^/]*\.(bin|h5|msgpack)(\.index[^/]*\.json)?"
    r"|adapter_model\.bin|adapter_config\.json|zrl_adapter\.json"
    r"|(generation_)?config\.json|chat_template\.(jinja|json)|additional_chat_templates/[^/]*\.jinja"
    r"|tokenizer(_config)?\.json|tokenizer\.model|special_tokens_map\.json|added_tokens\.json"
)
REFUSED_STATUSES = (401, 403)
LOG_IN = "Run `hf auth login` with a token that may write, or set HF_TOKEN"


def check_hub(repo: str, is_private: bool) -> None:
    """Raises an error if the upload at the run's end is sure to fail. It changes nothing on the Hub."""
    with hiding_credentials():
        from huggingface_hub import HfApi, constants, get_token
        from huggingface_hub.utils import HfHubHTTPError

        if constants.HF_HUB_OFFLINE:
            raise InputError("output.push_to_hub needs the Hub, and HF_HUB_OFFLINE is set")
        if not get_token():
            raise InputError(f"output.push_to_hub needs a token, and there is none. {LOG_IN}")
        hub = HfApi()
        try:
            account = hub.whoami()
        except HfHubHTTPError as error:
            if getattr(error.response, "status_code", None) in REFUSED_STATUSES:
                raise InputError(f"the Hub refuses the token: {describe(error, 'hub')}. {LOG_IN}") from None
            # The Hub limits this route strictly and a mirror may lack it, which says nothing of the token.
            account = {}
        if is_read_only(account.get("auth", {}).get("accessToken", {})):
            raise InputError(f"output.push_to_hub cannot upload with a read-only token. {LOG_IN}")
        refuse_to_publish(hub, repo, is_private)


def push_to_hub(folder: Path, repo: str, is_private: bool, working_directory: Path) -> None:
    """Uploads a model's folder, and deletes any older model's files in the same commit."""
    with hiding_credentials():
        from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi

        hub = HfApi()
        # The repository may have been made public while the run trained.
        refuse_to_publish(hub, repo, is_private)
        hub.create_repo(repo, private=is_private, exist_ok=True)
        files = published_files(folder, working_directory)
        older = [name for name in hub.list_repo_files(repo) if FILES_OF_A_MODEL.fullmatch(name)]
        operations = [
            *(CommitOperationDelete(name) for name in older if name not in files),
            *(CommitOperationAdd(name, content) for name, content in files.items()),
        ]
        hub.create_commit(repo, operations, commit_message="Upload a model trained with zrl")


def is_read_only(token: Mapping[str, Any]) -> bool:
    if token.get("role") == "fineGrained" and "fineGrained" in token:
        scopes = token["fineGrained"].get("scoped", [])
        return not any("write" in permission for scope in scopes for permission in scope["permissions"])
    return token.get("role") == "read"


def refuse_to_publish(hub: Any, repo: str, is_private: bool) -> None:
    from huggingface_hub.utils import RepositoryNotFoundError

    try:
        is_public = not hub.model_info(repo).private
    except RepositoryNotFoundError:
        return
    if is_public and is_private:
        raise InputError(
            f"{repo} is a public repository, and output.hub_private is true. To publish the model, set "
            "output.hub_private = false. Otherwise make the repository private, or name another"
        )


@contextmanager
def hiding_credentials() -> Iterator[None]:
    """Turns the client's exceptions into zrl's, since their text may repeat the token."""
    try:
        yield
    except Error:
        raise
    except ImportError as error:
        raise InputError(f"output.push_to_hub needs the Hub's client: {describe(error, 'hub')}") from None
    except BaseException as error:
        raise Error(describe(error, "hub")) from None
