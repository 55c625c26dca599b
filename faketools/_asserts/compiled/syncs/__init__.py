"""Records what makes the host wait, for `assert_no_host_sync`."""
