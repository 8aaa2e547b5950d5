"""Host code: requests, scheduling, pages, compiled programs and the tuner."""
