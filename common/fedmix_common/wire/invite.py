"""The one file that a worker needs in order to join."""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from fedmix_common.errors import InputError
from fedmix_common.storage import write_atomically

CERTIFICATE_NAME = "coordinator.fedmix.invalid"  # fixed, so that any address can be dialled
# Left beside the invite, for workers that share its folder and come up after the coordinator left.
FINISHED_MARK = "finished"


class Invite(BaseModel):
    model_config = ConfigDict(frozen=True)

    version: Literal[1] = 1
    address: str
    tls: bool  # false only while the coordinator listens on loopback
    ca: str = Field(repr=False)
    certificate_name: str = CERTIFICATE_NAME
    token: str = Field(repr=False, pattern=r"^[A-Za-z0-9_-]+$")

    @classmethod
    def read(cls, path: Path) -> "Invite":
        try:
            return cls.model_validate_json(path.read_text(encoding="utf-8-sig"))
        except OSError as error:
            raise InputError(f"Cannot read the invite {path}: {error.strerror}.") from None
        except (ValidationError, UnicodeDecodeError):  # their text would quote the token
            raise InputError(
                f"{path} is not an invite that this version can read. "
                "Copy it from the coordinator again, unchanged."
            ) from None

    def write(self, path: Path) -> None:
        write_atomically(path, self.model_dump_json(indent=2) + "\n", secret=True)

    @property
    def metadata(self) -> tuple[tuple[str, str]]:
        return (("authorization", f"Bearer {self.token}"),)
