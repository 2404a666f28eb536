"""Published vectors, through the functions that masks are made with."""

from fedmix_common.masking.keys import ExchangeKey, Identity, derive_key, is_signed, is_usable
from fedmix_common.masking.masks import keystream

unhex = bytes.fromhex


def test_x25519_of_rfc_7748_section_6():
    alice = ExchangeKey(unhex("77076d0a7318a57d3c16c17251b26645df4c2f87ebc0992ab177fba51db92c2a"))
    bob = unhex("de9edb7d7b7dc1b4d35b61c2ece435373f8343c85b78674dadfc7e146f882b4f")
    assert alice.public.hex() == "8520f0098930a754748b7ddcb43ef75a0dbf3a0d26381af4eba4a98eaa9b4e6a"
    shared = alice.shared_with(bob)
    assert shared.hex() == "4a5d9d5ba4ce2de1728e3bf480350f25e07e21c947d19e3376f09b3c1e161742"
    assert is_usable(bob) and not is_usable(bytes(32))


def test_ed25519_of_rfc_8032_test_2():
    signer = Identity(unhex("4ccd089b28ff96da9db6c346ec114e0f5b8a319f35aba624da8cf6ed4fb8a6fb"))
    assert signer.public.hex() == "3d4017c3e843895a92b70aa74d1b7ebc9c982ccf2ec4968cc0cd55f12af4660c"
    signature = signer.sign(b"\x72")
    assert signature.hex() == (
        "92a009a9f0d4cab8720e820b5f642540a2b27b5416503f8fb3762223ebdb69da"
        "085ac1e43e15996e458f3613d0f11d8c387b2eaeb4302aeeb00d291612bb0c00"
    )
    assert is_signed(signer.public, b"\x72", signature)
    assert not is_signed(signer.public, b"\x73", signature)


def test_hkdf_of_rfc_5869_case_3():
    key = derive_key(b"\x0b" * 22, b"")
    assert key.hex() == "8da4e775a563c18f715f802a063c5a31b8a11f5c5ee1879ec3454e5f3c738d2d"


def test_aes_256_ctr_of_rfc_3686_vector_7():
    key = unhex("776beff2851db06f4c8a0542c8696f6c6a81af1eec96b4d37fc1d689e6c1c104")
    stream = keystream(key, unhex("00000060db5672c97aa8f0b200000001"))
    assert stream.update(b"Single block msg").hex() == "145ad01dbf824ec7560863dc71e3e0c0"


def test_an_identity_depends_on_the_secret_and_the_name():
    pairs = [(b"a", "north"), (b"a", "north"), (b"b", "north"), (b"a", "east")]
    assert len({Identity.of(*pair).public for pair in pairs}) == 3
