"""MDPs: their validation, policies, tasks and sampling."""
