"""What a caller may make the frontend do.

A Python program acts with its own rights, so it is `TRUSTED`. A server's clients are strangers who
would act with the server's rights, so they are `UNTRUSTED`.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class CallerPolicy:
    # Without allowed_local_media_path, any file may be read. Errors may name paths.
    may_see_files: bool
    # Without allowed_media_domains, a download may come from an address that is not public.
    may_reach_private_hosts: bool
    # A download may go through a proxy that the environment names.
    may_use_proxy: bool
    # An image may be a PIL image, an array or bytes, rather than a URL.
    may_pass_objects: bool
    # Without enable_mm_embeds, an image may be given as its embeddings.
    may_pass_embeddings: bool
    # mm_processor_kwargs may make an image cost more tokens than the engine's own options allow.
    may_raise_image_cost: bool
    # limits.download_bytes holds for each prompt of a call, rather than for all of them together.
    may_download_per_prompt: bool


TRUSTED = CallerPolicy(
    may_see_files=True,
    may_reach_private_hosts=True,
    may_use_proxy=True,
    may_pass_objects=True,
    may_pass_embeddings=True,
    may_raise_image_cost=True,
    may_download_per_prompt=True,
)
UNTRUSTED = CallerPolicy(
    may_see_files=False,
    may_reach_private_hosts=False,
    may_use_proxy=False,
    may_pass_objects=False,
    may_pass_embeddings=False,
    may_raise_image_cost=False,
    may_download_per_prompt=False,
)
