"""JAX's persistent compilation cache, with settings that suit this library's programs."""

import os
import pathlib
import stat

import jax
from jax.experimental.compilation_cache import compilation_cache


def enable_compilation_cache(directory: str | os.PathLike[str] | None = None) -> pathlib.Path:
    """Keep compiled programs on disk, so that a later process need only trace them.

    It applies to all JAX programs of this process, from this call on. JAX keys each entry by the program,
    the device and its own version. It never deletes one, and the directory can be deleted at any time.

    Args:
        directory: where to keep them. By default `expfam_jax/compiled` in `$XDG_CACHE_HOME`, or else in
            `~/.cache`. If it does not exist, it is created with access for this user alone.

    Returns:
        The absolute path of the directory.

    Raises:
        PermissionError: if another user owns the directory or any user can write to it, since JAX executes
            the code that it finds there; or if this user cannot write to it. Its group is trusted.
        OSError: if the directory cannot be created.

    Examples:
        ```python
        ef.enable_compilation_cache()
        ```
    """
    if directory is None:
        directory = pathlib.Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "expfam_jax", "compiled")
    path = pathlib.Path(directory).expanduser().resolve()
    path.mkdir(mode=0o700, parents=True, exist_ok=True)
    if os.name == "posix" and (path.stat().st_mode & stat.S_IWOTH or path.stat().st_uid != os.getuid()):
        raise PermissionError(
            f"directory is {path}, which another user owns or any user can write to, and JAX would execute "
            "the code in it. Use a directory of your own."
        )
    if not os.access(path, os.W_OK):
        raise PermissionError(f"directory is {path}, which this user cannot write to.")
    compilation_cache.set_cache_dir(str(path))
    # Most of the library's programs compile in less than JAX's default threshold of one second.
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    # JAX decides at its first compilation whether it has a cache, and which.
    compilation_cache.reset_cache()
    return path
