"""The coordinator's TLS identity."""

import datetime
from dataclasses import dataclass, field
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from fedmix_common.errors import InputError
from fedmix_common.wire.invite import CERTIFICATE_NAME


@dataclass(frozen=True)
class Identity:
    """PEM text throughout."""

    ca: str
    certificate: str
    key: str = field(repr=False)
    name: str = CERTIFICATE_NAME


def make_identity() -> Identity:
    """A new CA signs one certificate. The CA's key is then dropped, so it can never leak."""
    ca_key, key = ec.generate_private_key(ec.SECP256R1()), ec.generate_private_key(ec.SECP256R1())
    ca = _issue("fedmix CA", ca_key, ca_key, x509.BasicConstraints(ca=True, path_length=0))
    names = x509.SubjectAlternativeName([x509.DNSName(CERTIFICATE_NAME)])
    key_bytes = key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    return Identity(ca, _issue(CERTIFICATE_NAME, key, ca_key, names), key_bytes.decode())


def read_identity(folder: Path) -> Identity:
    """The user's own `ca.pem`, `certificate.pem` and `key.pem`."""
    try:
        ca, chain, key = ((folder / f"{n}.pem").read_text() for n in ("ca", "certificate", "key"))
        authorities = x509.load_pem_x509_certificates(ca.encode())
        certificate = x509.load_pem_x509_certificate(chain.encode())
        public_key = serialization.load_pem_private_key(key.encode(), None).public_key()
        names = certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
        name = names.get_values_for_type(x509.DNSName)[0]
    except (IndexError, x509.ExtensionNotFound):
        raise InputError(
            f"certificate.pem in {folder} needs a DNS name in its subjectAltName."
        ) from None
    except (OSError, ValueError, TypeError) as error:
        raise InputError(
            f"{folder} must hold ca.pem, certificate.pem and an unencrypted key.pem: {error}"
        ) from None
    if public_key != certificate.public_key():
        raise InputError(f"key.pem in {folder} does not belong to certificate.pem.")
    _check_dates([certificate], folder / "certificate.pem")
    _check_dates(authorities, folder / "ca.pem")
    return Identity(ca, chain, key, name.replace("*", "fedmix"))


def _check_dates(choices: list[x509.Certificate], path: Path) -> None:
    """One must be valid now. A bundle of CAs may also hold retired ones."""
    now = datetime.datetime.now(datetime.UTC)
    if any(each.not_valid_before_utc <= now <= each.not_valid_after_utc for each in choices):
        return
    start, end = choices[0].not_valid_before_utc, choices[0].not_valid_after_utc
    fault = (
        f"expired on {end:%Y-%m-%d %H:%M}"
        if end < now
        else f"is not valid until {start:%Y-%m-%d %H:%M}"
    )
    raise InputError(
        f"{path} {fault} UTC, so every worker would refuse it. Renew it, or check the date here."
    )


def _issue(
    subject: str,
    key: ec.EllipticCurvePrivateKey,
    ca_key: ec.EllipticCurvePrivateKey,
    extension: x509.ExtensionType,
) -> str:
    now = datetime.datetime.now(datetime.UTC)
    certificate = (
        x509.CertificateBuilder()
        .subject_name(x509.Name.from_rfc4514_string(f"CN={subject}"))
        .issuer_name(x509.Name.from_rfc4514_string("CN=fedmix CA"))
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - datetime.timedelta(days=2))  # sites' clocks may be behind
        .not_valid_after(now + datetime.timedelta(days=3650))
        .add_extension(extension, critical=key is ca_key)
        .sign(ca_key, hashes.SHA256())
    )
    return certificate.public_bytes(serialization.Encoding.PEM).decode()
