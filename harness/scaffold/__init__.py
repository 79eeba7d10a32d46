"""`harness init`: create a project, or upgrade one."""
